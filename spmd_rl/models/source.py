"""ModelSource: a model's config, tokenizer and stop tokens, with the user's overrides applied."""

import copy
import difflib
import fnmatch
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from spmd_rl.config.schema import ModelConfig
from spmd_rl.console import warn
from spmd_rl.errors import UsageError
from spmd_rl.models.fetch import model_folder, weight_files
from spmd_rl.models.spec import ModelSpec
from spmd_rl.models.vision import FAMILIES, Vision
from spmd_rl.storage import fingerprint, read_json
from spmd_rl.thoughts import is_thought_mark

_CONFIG_FILES = ("config.json", "generation_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class ModelSource:
    def __init__(
        self,
        settings: ModelConfig,
        key: str = "model.path",
        is_causal: bool = True,
        image_options: dict[str, Any] | None = None,
    ) -> None:
        """`key` is the one that named the model, for messages."""
        assert settings.path
        self.key = key
        self.name = settings.path
        self.trust_remote_code = settings.trust_remote_code
        self.sees = settings.use_vision_tower  # None leaves it to the rows, until `settle_images` has seen them all
        self._image_options = image_options or {}
        self.folder = self._fetch(with_weights=False)
        try:
            stored = AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
            self.tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:
            others = "vocab.json", "special_tokens_map.json", "added_tokens.json"
            for name in fnmatch.filter(_CONFIG_FILES + _TOKENIZER_FILES + others, "*.json"):
                read_json(self.folder / name)  # names a damaged one, which transformers does not
            hint = " Set model.trust_remote_code=true if you trust it." if "trust_remote_code" in str(error) else ""
            raise UsageError(f"{self.key}: cannot load {self.name}: {str(error).splitlines()[0]}{hint}") from error
        self.config = _overridden(stored, settings.override_config)
        self.text_config = self.config.get_text_config()
        before = stored.to_dict()
        self.config_changes = {k: v for k, v in self.config.to_dict().items() if before.get(k) != v}
        self.config_changes.pop("_name_or_path", None)
        if settings.custom_chat_template:
            self.tokenizer.chat_template = settings.custom_chat_template
        elif self.config.model_type in FAMILIES and "image" not in str(self.tokenizer.chat_template):
            of_processor = read_json(self.folder / "chat_template.json") or {}  # in older models, the one for images
            self.tokenizer.chat_template = of_processor.get("chat_template", self.tokenizer.chat_template)
        self.quantisation = _quantisation(stored, self.folder)
        self._known_tokens = max(self.tokenizer.get_vocab().values(), default=0) + 1
        self._check(is_causal)

    @cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec.of(self.config)

    @cached_property
    def vision(self) -> Vision:
        if (kind := self.config.model_type) not in FAMILIES:
            raise UsageError(f"{self.name} ({kind}) cannot be shown images; these types can: {', '.join(FAMILIES)}")
        return Vision(self.folder, self.config, self._image_options)

    @property
    def model_class(self) -> Any:
        """For text alone, transformers' class leaves out some families' towers, and has none for others."""
        is_causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        is_whole = self.config.model_type in FAMILIES and (self.sees or not is_causal)
        return transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM

    def expect_images(self) -> Vision:
        """Notes that a message has an image, or raises ValueError if the model cannot be shown one."""
        try:
            vision = self.vision
        except UsageError as error:
            raise ValueError(str(error)) from None
        if self.sees is False:
            raise ValueError("there is an image, and the vision tower is off: set model.use_vision_tower=true")
        self.sees = True
        return vision

    @property
    def context_length(self) -> int | None:
        """The model's number of positions, or None if it has no limit."""
        positions = getattr(self.text_config, "max_position_embeddings", None)
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if positions and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
            original = rope.get("original_max_position_embeddings", positions)
            return max(positions, int(original * (rope.get("factor") or 1)))
        return positions

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The tokens that end a turn: all that config.json, generation_config.json or the tokenizer names."""
        generation = read_json(self.folder / "generation_config.json") or {}
        named = (getattr(self.text_config, "eos_token_id", None), generation.get("eos_token_id"))
        lists = [ids if isinstance(ids, list) else [ids] for ids in (*named, self.tokenizer.eos_token_id)]
        return frozenset(token for ids in lists for token in ids if token is not None)

    @cached_property
    def _skippable_tokens(self) -> frozenset[int]:
        """The special tokens, but for a thought's marks, by which a reward tells the reasoning from the answer."""
        added = self.tokenizer.added_tokens_decoder
        special = {*self.tokenizer.all_special_ids, *(number for number, token in added.items() if token.special)}
        return frozenset(special - {number for number, token in added.items() if is_thought_mark(token.content)})

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        """The text of the ids. It leaves out those of a padded vocabulary, which have none."""
        skipped = self._skippable_tokens if skip_special_tokens else ()
        known = [token for token in map(int, token_ids) if token < self._known_tokens and token not in skipped]
        return self.tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def max_length(self, wanted: int, max_model_len: int | None) -> int:
        """The most tokens in a sequence: those wanted, as far as rollout.max_model_len and the model allow."""
        limit = self.context_length
        if max_model_len and limit and max_model_len > limit:
            raise UsageError(f"rollout.max_model_len is {max_model_len}, but the model has only {limit} positions")
        return min(filter(None, (wanted, max_model_len, limit)))

    def companion(self, path: str | None, key: str, longest: int) -> "ModelSource | None":
        """Opens another model, if one is named, and checks that it can read this one's token ids."""
        if not path:
            return None
        other = ModelSource(ModelConfig(path, self.trust_remote_code), key, image_options=self._image_options)
        ours = self.tokenizer.get_vocab()
        theirs = other.tokenizer.get_vocab()
        if odd := min((token for token in ours if ours[token] != theirs.get(token)), key=ours.get, default=None):
            raise UsageError(f"{key}: {path} has another tokenizer than model.path: id {ours[odd]} is not {odd!r}")
        if other.text_config.vocab_size < self.text_config.vocab_size:
            raise UsageError(f"{key}: {path} has a smaller vocab_size than model.path, whose samples may hold any id")
        if (other.context_length or longest) < longest:
            raise UsageError(f"{key}: {path} has {other.context_length} positions, and a sequence may have {longest}")
        return other

    def fetch_weights(self) -> None:
        self.folder = self._fetch(with_weights=True)

    def fingerprint(self) -> str:
        present = [self.folder / name for name in _CONFIG_FILES + _TOKENIZER_FILES if (self.folder / name).exists()]
        return fingerprint(*present, *weight_files(self.folder))

    def save_metadata(self, folder: Path, config: Any) -> None:
        """Writes everything of a Hugging Face folder but its weights."""
        config = copy.deepcopy(config)
        config.get_text_config().update(self.spec.sglang_settings())
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        # Copied as it is: transformers refuses to save some generation configs that it loads.
        generation = read_json(self.folder / "generation_config.json")
        generation = generation or GenerationConfig.from_model_config(config).to_diff_dict()
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
        patterns = ["*processor_config.json"]
        patterns += ["*.py"] if self.trust_remote_code else []
        patterns += [] if self.tokenizer.chat_template else ["chat_template.json"]  # a processor's, in older models
        for file in (file for pattern in patterns for file in self.folder.glob(pattern)):
            (folder / file.name).write_bytes(file.read_bytes())

    def _fetch(self, with_weights: bool) -> Path:
        try:
            return model_folder(self.name, with_weights)
        except UsageError as error:
            raise UsageError(f"{self.key}: {error}") from error

    def _check(self, is_causal: bool) -> None:
        is_remote = "AutoModelForCausalLM" in (getattr(self.config, "auto_map", None) or {})
        is_known = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or self.config.model_type in FAMILIES
        if is_causal and not (is_known or is_remote):
            raise UsageError(f"{self.key}: {self.name} is a {self.config.model_type}, not a causal language model")
        if caveat := self.spec.caveat:
            warn(f"{self.key}: {self.name} will not run as it was published: {caveat}")
        if not self.tokenizer.encode("a b", add_special_tokens=False):
            raise UsageError(f"{self.key}: {self.name} has no tokenizer files")
        try:
            self.tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"model.custom_chat_template, line {error.lineno}: {error.message}") from error
        except Exception:  # no template, or one that wants other messages: the rows will tell
            pass


@dataclass(frozen=True)
class ModelSources:
    """The models that a run trains with, and the most tokens in a sequence, which all of them can read."""

    policy: ModelSource
    critic: ModelSource | None
    teacher: ModelSource | None
    max_length: int

    def __post_init__(self) -> None:
        for source in self.each():
            if source.quantisation:
                raise UsageError(
                    f"{source.key}: {source.name} is quantised ({source.quantisation}), and training needs plain "
                    "weights. Use the model's bfloat16 release, or save a dequantised copy (see docs/models.md)"
                )
            if (switch := source.spec.rotary_switch) and self.max_length > switch:
                warn(
                    f"{source.name} changes its rotary embedding for a whole micro-batch when one sequence passes "
                    f"{switch} tokens, so log-probs will depend on the packing. Set rollout.max_model_len={switch}"
                )

    def each(self) -> list[ModelSource]:
        return list(dict.fromkeys(filter(None, (self.policy, self.critic, self.teacher))))

    def describe(self, lora_rank: int) -> list[str]:
        adapters = f", with LoRA of rank {lora_rank}" if lora_rank else ""
        others = [f"{role}: {source.name}" for role in ("critic", "teacher") if (source := getattr(self, role))]
        tower = ", with its vision tower" if self.policy.sees else ""
        return [f"model: {self.policy.name} ({self.policy.config.model_type}){tower}{adapters}", *others]


def _quantisation(config: Any, folder: Path) -> str | None:
    """The method by which the stored weights are quantised, or None."""
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    if settings := next(filter(None, found), None):
        is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # older ones name no method
        return settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "unnamed method")
    return "modelopt" if (folder / "hf_quant_config.json").exists() else None


def _overridden(config: Any, overrides: dict[str, Any]) -> Any:
    """Builds the config anew, so that values which transformers derives from others follow."""
    if not overrides:
        return config
    values = copy.deepcopy(config.to_dict())
    if "layer_types" not in overrides and {"num_hidden_layers", "use_sliding_window"} & set(overrides):
        values.pop("layer_types", None)
    for name, value in overrides.items():
        name = config.attribute_map.get(name, name)
        if name in ("rope_theta", "rope_scaling") and "rope_parameters" in values:  # their older names
            value = value if name == "rope_scaling" else {name: value}
            name = "rope_parameters"
        if name not in values and not hasattr(config, name):
            nearest = difflib.get_close_matches(name, values, n=1, cutoff=0)[0]
            raise UsageError(f"model.override_config.{name}: the model has no such setting. Did you mean {nearest}?")
        values[name] = _merged(values.get(name), value)
    try:
        return type(config).from_dict(values)
    except Exception as error:
        raise UsageError(f"model.override_config: {error}") from error


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    renamed = {"rope_type": new["type"]} if "type" in new and "rope_type" in old else {}
    return old | renamed | {name: _merged(old.get(name), value) for name, value in new.items()}

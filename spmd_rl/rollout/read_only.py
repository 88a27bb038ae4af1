"""Messages that refuse to be edited, since an edit would not reach the tokens. Their copies are ordinary."""

from typing import Any, NoReturn

import yaml

from spmd_rl.types import Message


def refuse_edit(*arguments: Any, **keywords: Any) -> NoReturn:
    raise TypeError(
        "episode.messages cannot be edited: it only shows the tokens so far. Add to the conversation with "
        "episode.add_messages or episode.add_text, or edit a copy.deepcopy of it for your own use"
    )


class _Message(Message):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = refuse_edit

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Messages(list[Message]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = refuse_edit
    append = clear = extend = insert = pop = remove = reverse = sort = refuse_edit

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_representer(_Message, _dumper.represent_dict)
    _dumper.add_representer(_Messages, _dumper.represent_list)


def read_only(messages: list[Message]) -> list[Message]:
    return _Messages(map(_Message, messages))

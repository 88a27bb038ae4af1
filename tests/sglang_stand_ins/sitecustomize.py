"""Import-only stand-ins for two GPU packages that SGLang imports, and does not compute with, on a CPU."""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _Uncallable(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Uncallable(name, (), {})

    def __call__(cls, *args, **kwargs):
        if cls.__name__ == "_do_native_uint8_resize_on_cpu":  # SGLang 1.0 asks this on import
            return False
        raise RuntimeError(f"{cls.__name__} is only a stand-in, and SGLang was not expected to call it")


class _Module(ModuleType):
    __version__ = "0.26.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Uncallable(name, (), {})


EDITS = {
    # SGLang pins the memory in which it records experts, and torch cannot without a GPU.
    "sglang.srt.state_capturer.base": ("pin_memory=True", "pin_memory=False"),
    # Triton's interpreter takes an array of one number as a loop's bound, and numpy no longer does.
    "triton.runtime.interpreter": ("int(self.handle.data))", "int(self.handle.data.item()))"),
}


class _Edited(SourceFileLoader):
    def get_code(self, name):
        return self.source_to_code(self.get_source(name).replace(*EDITS[name]), self.path)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name in EDITS:
            spec = PathFinder.find_spec(name, path)
            spec.loader = _Edited(name, spec.origin)
            return spec
        if name.partition(".")[0] in ("sgl_kernel", "torchvision"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Finder())

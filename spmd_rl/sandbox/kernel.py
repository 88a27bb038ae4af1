"""The calls to Linux by which a process gives up its files, its privileges and most system calls."""

# ruff: noqa: PTH102, PTH103, PTH110, PTH112, PTH120, PTH123
import ctypes
import os
import struct

_libc = ctypes.CDLL(None, use_errno=True)
# These numbers are the same on every machine.
_CALLS = {
    "pidfd_open": 434,
    "close_range": 436,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}
_CLONE_NEWUSER, _CLONE_NEWNS = 0x10000000, 0x20000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_CAPABILITY_VERSION = 0x20080522
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_RECEIVE_CALL, _ANSWER_CALL, _CONTINUE = 0xC0502100, 0xC0182101, 1
# Landlock's rights to files, and how many of them each of its versions knows.
_WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1 << 1, 1 << 2, 1 << 3, 1 << 14
_RIGHTS_KNOWN = {1: 13, 2: 14, 3: 15}


def call(name: str, *arguments: int | bytes | ctypes.Array | None, number: int | None = None) -> int:
    """Calls the C library, or the kernel itself where there is a number. Raises OSError with the call's name."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    number = number or _CALLS.get(name)
    result = _libc.syscall(ctypes.c_long(number), *words) if number else getattr(_libc, name)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def enter_namespaces(folder: str, readable: list[str], disk_mb: int) -> None:
    """Makes `folder` a read-only root that holds only `readable`, and moves to its /scratch, which is in memory."""
    user = os.geteuid()
    group = os.getegid()
    call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    root = os.fsencode(folder)
    call("mount", b"tmpfs", root, b"tmpfs", 0, None)
    for path in map(os.fsencode, readable):
        _bind(path, root + path)
    os.mkdir(root + b"/scratch")
    read_only = struct.pack("4Q", 1, 0, 0, 0)
    call("mount_setattr", _AT_FDCWD, root, _AT_RECURSIVE, read_only, len(read_only))
    call("mount", b"tmpfs", root + b"/scratch", b"tmpfs", 0, b"size=%dm,nr_inodes=4096" % disk_mb)
    os.chroot(root)
    os.chdir("/scratch")


def _bind(source: bytes, target: bytes) -> None:
    if os.path.exists(target):  # within an earlier one
        return
    if os.path.isdir(source):
        os.makedirs(target)
    else:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target)
    call("mount", source, target, None, _MS_BIND | _MS_REC, None)


def enter_landlock(folder: str, readable: list[str]) -> None:
    """Moves to `folder`, and gives up opening anything outside it but `readable`."""
    version = call("landlock_create_ruleset", None, 0, 1)
    every_right = (1 << _RIGHTS_KNOWN[min(version, 3)]) - 1
    rules = call("landlock_create_ruleset", struct.pack("Q", every_right), 8, 0)
    rights = {path: _READ_FILE | (_READ_DIR if os.path.isdir(path) else 0) for path in readable}
    rights |= {folder: every_right, os.devnull: _READ_FILE | _WRITE_FILE | _TRUNCATE}
    for path, allowed in rights.items():
        call("landlock_add_rule", rules, 1, struct.pack("=Qi", allowed & every_right, os.open(path, os.O_PATH)), 0)
    call("landlock_restrict_self", rules, 0)
    os.chdir(folder)


def forbid_new_privileges() -> None:
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def drop_capabilities() -> None:
    """After this, root cannot raise a limit either."""
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


def die_with(parent: int) -> None:
    call("prctl", _PR_SET_PDEATHSIG, 9, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def add_filter(code: bytes, seccomp_number: int, listens: bool = False) -> int:
    """Binds this process and its children. With `listens`, returns the descriptor on which the filter asks."""
    steps = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(steps))
    return call("seccomp", _SET_MODE_FILTER, _NEW_LISTENER if listens else 0, program, number=seccomp_number)


def receive_call(listener: int) -> tuple[int, int]:
    """The id and the system call number of what a filter asks about."""
    question = ctypes.create_string_buffer(80)
    call("ioctl", listener, _RECEIVE_CALL, question)
    return struct.unpack_from("Q8xi", question)


def answer_call(listener: int, call_id: int, error: int) -> None:
    """Fails the call with `error`, or lets it go on if that is 0."""
    call("ioctl", listener, _ANSWER_CALL, struct.pack("QqiI", call_id, 0, -error, 0 if error else _CONTINUE))

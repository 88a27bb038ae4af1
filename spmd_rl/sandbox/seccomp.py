"""The seccomp filters, as classic BPF: which system calls a program may make, and which of them its guard counts."""

import errno
import os
import struct

# Each entry is a call's name, its number on x86_64, and its number on aarch64 if it exists there.
_FREE = """
read:0:63 write:1:64 readv:19:65 writev:20:66 pread64:17:67 pwrite64:18:68 lseek:8:62 close:3:57 dup:32:23 dup2:33:
dup3:292:24 pipe:22: pipe2:293:59 fsync:74:82 fdatasync:75:83 ftruncate:77:46 flock:73:32 stat:4: lstat:6: fstat:5:80
newfstatat:262:79 statx:332:291 access:21: faccessat:269:48 faccessat2:439:439 readlink:89: readlinkat:267:78
getdents64:217:61 getcwd:79:17 chdir:80:49 fchdir:81:50 umask:95:166 rename:82: renameat:264:38 unlink:87:
unlinkat:263:35 rmdir:84: mkdir:83: mkdirat:258:34 brk:12:214 munmap:11:215 mremap:25:216 mprotect:10:226 madvise:28:233
msync:26:227 futex:202:98 set_robust_list:273:99 rseq:334:293 sched_yield:24:124 sched_getaffinity:204:123
getcpu:309:168 rt_sigaction:13:134 rt_sigprocmask:14:135 rt_sigreturn:15:139 rt_sigpending:127:136 rt_sigsuspend:130:133
rt_sigtimedwait:128:137 sigaltstack:131:132 restart_syscall:219:128 pause:34: alarm:37: setitimer:38:103
getitimer:36:102 nanosleep:35:101 clock_nanosleep:230:115 clock_gettime:228:113 clock_getres:229:114 gettimeofday:96:169
time:201: times:100:153 getrusage:98:165 getrlimit:97:163 setrlimit:160:164 poll:7: ppoll:271:73 select:23:
pselect6:270:72 epoll_create1:291:20 epoll_ctl:233:21 epoll_wait:232: epoll_pwait:281:22 eventfd2:290:19 sendto:44:206
recvfrom:45:207 getsockname:51:204 getpeername:52:205 shutdown:48:210 getpid:39:172 gettid:186:178 getppid:110:173
getuid:102:174 geteuid:107:175 getgid:104:176 getegid:108:177 uname:63:160 sysinfo:99:179 getrandom:318:278 wait4:61:260
exit:60:93 exit_group:231:94 close_range:436:436
"""
_OTHERS = """
open:2: openat:257:56 clone:56:220 mmap:9:222 ioctl:16:29 fcntl:72:25 socketpair:53:199 kill:62:129 tgkill:234:131
prlimit64:302:261 socket:41:198 execve:59:221 fork:57: vfork:58: seccomp:317:277
"""
MACHINES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}  # the column above, and AUDIT_ARCH_*

_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _ASK_GUARD, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_REFUSE = _FAIL | errno.EPERM

_CLONE_THREAD = 0x10000
_CLONE_NAMESPACES = 0x7E020000
_SHARED_ANONYMOUS = 0x21
_IOCTLS = (0x5401, 0x541B, 0x5421, 0x5450, 0x5451)  # TCGETS, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX
_FCNTLS = (*range(8), 1030)  # copies, flags and locks. F_SETOWN would signal another process
_OPENS = {"open": 1, "openat": 2}  # which argument has the flags


def numbers(machine: str = os.uname().machine) -> dict[str, int]:
    column = MACHINES[machine][0]
    entries = (entry.split(":") for entry in (_FREE + _OTHERS).split())
    return {entry[0]: int(entry[column]) for entry in entries if entry[column]}


def allowing_filter() -> bytes:
    """Lets this process compute, start threads and use files, but not fork, open a socket or reach a process."""
    pid = os.getpid()
    rules = {entry.partition(":")[0]: _return(_ALLOW) for entry in _FREE.split()}
    rules |= {name: _return(_REFUSE) for name in ("socket", "execve", "fork", "vfork")}
    rules["clone"] = _if_argument(0, [_CLONE_THREAD], _ALLOW, _REFUSE, mask=_CLONE_THREAD | _CLONE_NAMESPACES)
    # Shared pages stay in memory once unmapped, where RLIMIT_AS no longer counts them.
    rules["mmap"] = _if_argument(3, [_SHARED_ANONYMOUS], _REFUSE, _ALLOW, mask=_SHARED_ANONYMOUS)
    rules["ioctl"] = _if_argument(1, _IOCTLS, _ALLOW, _FAIL | errno.ENOTTY)
    rules["fcntl"] = _if_argument(1, _FCNTLS, _ALLOW, _REFUSE)
    # asyncio needs a pair. One of SOCK_STREAM can only talk to itself, while one of datagrams takes any address.
    rules["socketpair"] = _if_argument(1, [1], _ALLOW, _REFUSE, mask=0xF)
    rules |= {name: _if_argument(0, [pid], _ALLOW, _REFUSE) for name in ("kill", "tgkill")}
    rules["prlimit64"] = _if_argument(0, [0, pid], _ALLOW, _REFUSE)
    # Before Linux 6.2, Landlock lets a file be truncated by opening it for anything but writing.
    truncating = [os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | 3]
    for name, index in _OPENS.items():
        rules[name] = _if_argument(index, truncating, _REFUSE, _ALLOW, mask=os.O_TRUNC | 3)
    return _filter(rules, _FAIL | errno.ENOSYS)  # on which the C library tries an older call


def counting_filter(counts_files: bool) -> bytes:
    """Asks the guard before each new thread, and before each call that may make a file or folder."""
    rules = {"clone": _if_argument(0, [_CLONE_THREAD], _ASK_GUARD, _ALLOW, mask=_CLONE_THREAD)}
    if counts_files:
        creating = os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)
        rules |= {name: _if_argument(index, [0], _ALLOW, _ASK_GUARD, mask=creating) for name, index in _OPENS.items()}
        rules |= {name: _return(_ASK_GUARD) for name in ("mkdir", "mkdirat")}
    return _filter(rules, _ALLOW)


def _filter(rules: dict[str, bytes], default: int) -> bytes:
    architecture = MACHINES[os.uname().machine][1]
    code = _step(_LOAD, _ARCHITECTURE) + _step(_JUMP_IF_EQUAL, architecture, skip_if_so=1) + _return(_REFUSE)
    code += _step(_LOAD, _NUMBER)
    for name, number in numbers().items():
        if rule := rules.get(name):
            code += _step(_JUMP_IF_EQUAL, number, skip_if_not=len(rule) // 8) + rule
    return code + _return(default)


def _if_argument(index: int, values: list[int] | tuple[int, ...], then: int, otherwise: int, mask: int = 0) -> bytes:
    """Compares an argument's lower 32 bits, which are all that the kernel reads of these."""
    code = _step(_LOAD, _ARGUMENTS + 8 * index) + _step(_AND, mask or 0xFFFFFFFF)
    for value in values:
        code += _step(_JUMP_IF_EQUAL, value, skip_if_not=1) + _return(then)
    return code + _return(otherwise)


def _return(action: int) -> bytes:
    return _step(_RETURN, action)


def _step(operation: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_so, skip_if_not, value)

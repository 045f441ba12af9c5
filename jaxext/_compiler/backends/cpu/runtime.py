"""The XLA FFI handler, in LLVM IR. The offsets are those of `xla/ffi/api/c_api.h`.

One handler serves every kernel. It finds the code in a hash table, by the key with which the call's
only attribute starts.

A call is a list of tickets in three phases. The calling thread and its helpers from XLA's pool
each take the next ticket, wait for the phase before it, and run it. Only a running thread holds a
ticket, so the call ends even if the pool never gets round to a helper. A helper that comes late
touches nothing but the job, which the last thread to leave frees.
"""

import ctypes
import functools
import pathlib
import re
import sys
from collections.abc import Sequence

import jax

from jaxext._compiler.ir.source import Unsupported

SYMBOL = "jaxext_launch"
DISPATCH, INSERT, LOAD = "jaxext_dispatch", "jaxext_insert", "jaxext_load"
KEY_BYTES = 32
_BUCKETS = 4093
_FAILED_PRECONDITION = 9
_FOREIGN = (
    "This executable holds a jaxext kernel for another kind of processor, or another version of "
    "jaxext or jaxlib. Compile the function again here, or ship it with jax.export."
)
_KNOWN_VERSIONS = ((0, 3), (0, 4), (0, 5))
_API_FIELDS = {0: "Error_Create", 2: "Error_Destroy", 11: "ThreadPool_Schedule"}


class Entry(ctypes.Structure):
    """A kernel in the handler's table. `next` is the following entry of its bucket."""

    _fields_ = [
        ("key", ctypes.c_char * KEY_BYTES),
        ("handler", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    ]


@functools.cache
def api_version() -> tuple[int, int]:
    """The version of the installed FFI, if its layout is one that the handler knows."""
    if sys.platform == "win32":
        raise Unsupported("anything on Windows")
    try:
        header = (pathlib.Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
    except OSError:
        header = ""
    version = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    fields = dict(enumerate(re.findall(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", header)))
    if version not in _KNOWN_VERSIONS or not _API_FIELDS.items() <= fields.items():
        raise Unsupported(f"for this jaxlib, whose FFI has the unknown version {version}")
    return version[0], version[1]


def handler(threads: int, ends: Sequence[int]) -> str:
    """The entry point of a module that defines `@prepare` and `@task`."""
    numbers = ", ".join(f"i64 {n}" for n in (threads, *ends))
    return f"""\
define ptr @handler(ptr %frame) #0 {{
  call void @{SYMBOL}(ptr %frame, ptr @prepare, ptr @task, {numbers})
  ret ptr null
}}
declare void @{SYMBOL}(ptr, ptr, ptr, i64, i64, i64, i64)"""


def _field(name: str, type_: str, base: str, offset: int | str) -> str:
    address = f"%{name}.at = getelementptr i8, ptr %{base}, i64 {offset}"
    return f"{address}\n  %{name} = load {type_}, ptr %{name}.at"


def _put(name: str, value: str, base: str, offset: int) -> str:
    return (
        f"%{name}.to = getelementptr i8, ptr %{base}, i64 {offset}\n  store {value}, ptr %{name}.to"
    )


def _dispatcher() -> str:
    """The handler and its table. Entries are only ever added, so readers need no lock."""
    major, minor = api_version()
    return f"""\
declare i32 @memcmp(ptr, ptr, i64)
declare void @{LOAD}(ptr, i64)
@buckets = internal global [{_BUCKETS} x ptr] zeroinitializer
@foreign = private constant [{len(_FOREIGN) + 1} x i8] c"{_FOREIGN}\\00"

define internal ptr @bucket(ptr %key) {{
  %hash = load i64, ptr %key, align 1
  %number = urem i64 %hash, {_BUCKETS}
  %bucket = getelementptr ptr, ptr @buckets, i64 %number
  ret ptr %bucket
}}

define void @{INSERT}(ptr %new) {{
  %bucket = call ptr @bucket(ptr %new)
  %first = load ptr, ptr %bucket
  {_put("next", "ptr %first", "new", Entry.next.offset)}
  store atomic ptr %new, ptr %bucket release, align 8
  ret void
}}

define internal ptr @find(ptr %key) {{
entry:
  %bucket = call ptr @bucket(ptr %key)
  %first = load atomic ptr, ptr %bucket acquire, align 8
  br label %test
test:
  %item = phi ptr [%first, %entry], [%next, %compare]
  %ended = icmp eq ptr %item, null
  br i1 %ended, label %exit, label %compare
compare:
  {_field("next", "ptr", "item", Entry.next.offset)}
  %order = call i32 @memcmp(ptr %item, ptr %key, i64 {KEY_BYTES})
  %same = icmp eq i32 %order, 0
  br i1 %same, label %exit, label %test
exit:
  ret ptr %item
}}

define ptr @{DISPATCH}(ptr %frame) {{
entry:
  %args = alloca [4 x i64]
  {_field("extension", "ptr", "frame", 8)}
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %call, label %extended
extended:
  {_field("kind", "i32", "extension", 8)}
  %is_query = icmp eq i32 %kind, 1
  br i1 %is_query, label %query, label %call
query:
  {_field("metadata", "ptr", "extension", 24)}
  {_put("size", "i64 24", "metadata", 8)}
  {_put("chain", "ptr null", "metadata", 16)}
  {_put("major", f"i32 {major}", "metadata", 24)}
  {_put("minor", f"i32 {minor}", "metadata", 28)}
  {_put("traits", "i32 0", "metadata", 32)}
  ret ptr null
call:
  {_field("attributes", "ptr", "frame", 160)}
  {_field("span", "ptr", "attributes", 0)}
  {_field("code", "ptr", "span", 0)}
  %known = call ptr @find(ptr %code)
  %is_new = icmp eq ptr %known, null
  br i1 %is_new, label %load, label %run
load:
  {_field("length", "i64", "span", 8)}
  call void @{LOAD}(ptr %code, i64 %length)
  %loaded = call ptr @find(ptr %code)
  %failed = icmp eq ptr %loaded, null
  br i1 %failed, label %refuse, label %run
run:
  %item = phi ptr [%known, %call], [%loaded, %load]
  {_field("handler", "ptr", "item", Entry.handler.offset)}
  %status = call ptr %handler(ptr %frame)
  ret ptr %status
refuse:
  {_field("api", "ptr", "frame", 16)}
  {_field("create", "ptr", "api", 48)}
  store i64 28, ptr %args
  {_put("no_extension", "ptr null", "args", 8)}
  {_put("message", "ptr @foreign", "args", 16)}
  {_put("reason", f"i32 {_FAILED_PRECONDITION}", "args", 24)}
  %error = call ptr %create(ptr %args)
  ret ptr %error
}}
"""


def launcher() -> str:
    """The module that all kernels share.

    A job holds: the next ticket (0), the tickets done (64), its threads so far (128), its owners
    (136), the task (144), the table of buffers (152), and the ends of the phases (160, 168, 176).
    """
    return f"""\
{_dispatcher()}
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)

define internal void @wait(ptr %job, i64 %count) {{
entry:
  %done.at = getelementptr i8, ptr %job, i64 64
  br label %test
test:
  %tries = phi i64 [0, %entry], [%more, %yield], [%more, %sleep]
  %more = add i64 %tries, 1
  %done = load atomic i64, ptr %done.at acquire, align 8
  %ready = icmp sge i64 %done, %count
  br i1 %ready, label %exit, label %pause
pause:
  %long = icmp sgt i64 %tries, 2000
  br i1 %long, label %sleep, label %yield
yield:
  call i32 @sched_yield()
  br label %test
sleep:
  call i32 @usleep(i32 50)
  br label %test
exit:
  ret void
}}

define internal void @work(ptr %job) {{
entry:
  %threads.at = getelementptr i8, ptr %job, i64 128
  %thread = atomicrmw add ptr %threads.at, i64 1 monotonic
  %done.at = getelementptr i8, ptr %job, i64 64
  {_field("task", "ptr", "job", 144)}
  {_field("table", "ptr", "job", 152)}
  {_field("end0", "i64", "job", 160)}
  {_field("end1", "i64", "job", 168)}
  {_field("end2", "i64", "job", 176)}
  br label %take
take:
  %ticket = atomicrmw add ptr %job, i64 1 monotonic
  %left = icmp slt i64 %ticket, %end2
  br i1 %left, label %run, label %exit
run:
  %in0 = icmp slt i64 %ticket, %end0
  %in1 = icmp slt i64 %ticket, %end1
  %later = select i1 %in1, i64 %end0, i64 %end1
  %before = select i1 %in0, i64 0, i64 %later
  call void @wait(ptr %job, i64 %before)
  call void %task(ptr %table, i64 %ticket, i64 %thread)
  atomicrmw add ptr %done.at, i64 1 release
  br label %take
exit:
  ret void
}}

define internal void @leave(ptr %job) {{
  %owners.at = getelementptr i8, ptr %job, i64 136
  %owners = atomicrmw sub ptr %owners.at, i64 1 acq_rel
  %last = icmp eq i64 %owners, 1
  %dead = select i1 %last, ptr %job, ptr null
  call void @free(ptr %dead)
  ret void
}}

define internal void @help(ptr %job) {{
  call void @work(ptr %job)
  call void @leave(ptr %job)
  ret void
}}

define internal void @collect(ptr %table, ptr %buffers, i64 %count) {{
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%next, %copy]
  %left = icmp slt i64 %i, %count
  br i1 %left, label %copy, label %exit
copy:
  %offset = mul i64 %i, 8
  {_field("buffer", "ptr", "buffers", "%offset")}
  {_field("data", "ptr", "buffer", 24)}
  %slot = getelementptr ptr, ptr %table, i64 %i
  store ptr %data, ptr %slot
  %next = add i64 %i, 1
  br label %test
exit:
  ret void
}}

define internal void @summon(ptr %frame, ptr %job) {{
entry:
  %args = alloca [5 x i64]
  {_field("api", "ptr", "frame", 16)}
  {_field("context", "ptr", "frame", 24)}
  {_field("destroy", "ptr", "api", 64)}
  {_field("schedule", "ptr", "api", 136)}
  store i64 40, ptr %args
  {_put("extension", "ptr null", "args", 8)}
  {_put("context", "ptr %context", "args", 16)}
  {_put("help", "ptr @help", "args", 24)}
  {_put("job", "ptr %job", "args", 32)}
  %error = call ptr %schedule(ptr %args)
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %exit, label %no_pool
no_pool:
  store i64 24, ptr %args
  store ptr %error, ptr %context.to
  call void %destroy(ptr %args)
  call void @leave(ptr %job)
  br label %exit
exit:
  ret void
}}

define void @{SYMBOL}(ptr %frame, ptr %prepare, ptr %task,
    i64 %threads, i64 %end0, i64 %end1, i64 %end2) {{
entry:
  {_field("n_args", "i64", "frame", 56)}
  {_field("args", "ptr", "frame", 72)}
  {_field("n_results", "i64", "frame", 96)}
  {_field("results", "ptr", "frame", 112)}
  %count = add i64 %n_args, %n_results
  %table = alloca ptr, i64 %count
  %second = getelementptr ptr, ptr %table, i64 %n_args
  call void @collect(ptr %table, ptr %args, i64 %n_args)
  call void @collect(ptr %second, ptr %results, i64 %n_results)
  call void %prepare(ptr %table)
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %serial, label %allocate
allocate:
  %job = call ptr @calloc(i64 1, i64 184)
  %failed = icmp eq ptr %job, null
  br i1 %failed, label %serial, label %share
serial:
  %ticket = phi i64 [0, %entry], [0, %allocate], [%next, %serial]
  call void %task(ptr %table, i64 %ticket, i64 0)
  %next = add i64 %ticket, 1
  %left = icmp slt i64 %next, %end2
  br i1 %left, label %serial, label %exit
share:
  {_put("owners", "i64 %threads", "job", 136)}
  {_put("task", "ptr %task", "job", 144)}
  {_put("table", "ptr %table", "job", 152)}
  {_put("end0", "i64 %end0", "job", 160)}
  {_put("end1", "i64 %end1", "job", 168)}
  {_put("end2", "i64 %end2", "job", 176)}
  br label %invite
invite:
  %invited = phi i64 [1, %share], [%one_more, %invite]
  call void @summon(ptr %frame, ptr %job)
  %one_more = add i64 %invited, 1
  %short = icmp slt i64 %one_more, %threads
  br i1 %short, label %invite, label %join
join:
  call void @work(ptr %job)
  call void @wait(ptr %job, i64 %end2)
  call void @leave(ptr %job)
  br label %exit
exit:
  ret void
}}
"""

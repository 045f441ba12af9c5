"""The XLA FFI handler, in LLVM IR.

One handler serves every kernel. When XLA makes an executable, the handler has Python link the code
in the call's only attribute, and XLA keeps the result as the state of that call. It counts such
states, so that Python can free the code once XLA has dropped the last.

A call is a list of tickets in three phases. The calling thread and its helpers from XLA's pool
each take the next ticket, wait for the phase before it, and run it. Only a running thread holds a
ticket, so the call ends even if the pool never gets round to a helper. A helper that comes late
touches nothing but the job, which the last thread to leave frees.
"""

import ctypes
import functools
import pathlib
import re
from collections.abc import Sequence

import jax

from jaxext._compiler.backends.cpu.native import layouts, pace
from jaxext._compiler.machine import Machine

LAUNCH, IDLE, CALL_LIBRARY = "jaxext_launch", "jaxext_idle", "jaxext_call_library"
#: What kernels call.
EXPORTS = LAUNCH, IDLE, CALL_LIBRARY, pace.IS_ALONE, pace.TOGGLE
INSTANTIATE, EXECUTE, RELEASE = "jaxext_instantiate", "jaxext_execute", "jaxext_release"
LOAD, STATE_TYPE, REFUSE = "jaxext_load", "jaxext_state_type", "jaxext_refuse"
_FAILED_PRECONDITION, _INSTANTIATE_STAGE = 9, 0
_UNLINKED = "jaxext was interrupted, or met the error above, while it linked a kernel."
#: The tries after which a waiting thread starts to yield, and then to sleep.
_SPINS, _YIELDS = 4000, 24000
#: The versions of XLA's FFI against which the handler's layouts were written.
OLDEST_VERSION, NEWEST_VERSION = (0, 3), (0, 6)
_API_FIELDS = {"Error_Create": 0, "Error_Destroy": 2, "State_Set": 7, "State_Get": 8}
_API_FIELDS |= {"ThreadPool_Schedule": 11}


@functools.cache
def api_version() -> tuple[int, int] | None:
    """The version of the installed FFI, if the handler can speak to it.

    A later minor version only appends fields or renames them, so the handler's layouts still hold.
    """
    try:
        header = (pathlib.Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_bytes()
    except OSError:
        return None
    version = tuple(map(int, re.findall(rb"#define XLA_FFI_API_M(?:AJ|IN)OR\s+(\d+)", header)))
    if len(version) != 2 or version[0] != NEWEST_VERSION[0] or version < OLDEST_VERSION:
        return None
    fields = re.findall(rb"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", header)
    has_moved = any(_API_FIELDS.get(name.decode(), k) != k for k, name in enumerate(fields))
    return None if has_moved else (version[0], version[1])


def handler(threads: int, ends: Sequence[int], is_timed: bool) -> str:
    """The entry point of a module that defines `@prepare` and `@task`."""
    numbers = ", ".join(f"i64 {n}" for n in (threads, *ends))
    toggle = f"call void @{pace.TOGGLE}(ptr {pace.STATE})" if is_timed else ""
    return f"""\
define ptr @handler(ptr %frame) #0 {{
  {toggle}
  call void @{LAUNCH}(ptr %frame, ptr @prepare, ptr @task, {numbers})
  {toggle}
  ret ptr null
}}
declare void @{LAUNCH}(ptr, ptr, ptr, i64, i64, i64, i64)"""


def _at(name: str, base: str, field: str) -> str:
    """The address of a field, such as `Job.task`, of the structure at `base`."""
    structure, _, path = field.partition(".")
    offset = layouts.offset(getattr(layouts, structure), path)
    return f"%{name} = getelementptr i8, ptr %{base}, i64 {offset}"


def _field(name: str, type_: str, base: str, field: str) -> str:
    return f"{_at(f'{name}.at', base, field)}\n  %{name} = load {type_}, ptr %{name}.at"


def _put(value: str, base: str, field: str) -> str:
    name = f"{base}.{field}"
    return f"{_at(name, base, field)}\n  store {value}, ptr %{name}"


def _new(name: str, structure: type[layouts.Header]) -> str:
    size = ctypes.sizeof(structure)
    lines = (
        f"%{name} = alloca i8, i64 {size}, align 8",
        _put(f"i64 {size}", name, "Header.struct_size"),
        _put("ptr null", name, "Header.extension"),
    )
    return "\n  ".join(lines)


def _stages() -> str:
    """The handlers of XLA's two stages, and the deleter of a state."""
    # The handler names the version that it was written for, which later ones go on serving.
    major, minor = min(api_version() or NEWEST_VERSION, NEWEST_VERSION)
    return f"""\
declare void @{LOAD}(ptr)
@{STATE_TYPE} = global i64 0
@unlinked = private constant [{len(_UNLINKED) + 1} x i8] c"{_UNLINKED}\\00"

define internal i1 @answer_query(ptr %frame) {{
entry:
  {_field("extension", "ptr", "frame", "CallFrame.extension")}
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %call, label %extended
extended:
  {_field("kind", "i32", "extension", "MetadataExtension.kind")}
  %is_query = icmp eq i32 %kind, 1
  br i1 %is_query, label %query, label %call
query:
  {_field("metadata", "ptr", "extension", "MetadataExtension.metadata")}
  {_put(f"i64 {ctypes.sizeof(layouts.Version)}", "metadata", "Metadata.version.struct_size")}
  {_put("ptr null", "metadata", "Metadata.version.extension")}
  {_put(f"i32 {major}", "metadata", "Metadata.version.major")}
  {_put(f"i32 {minor}", "metadata", "Metadata.version.minor")}
  {_put("i32 0", "metadata", "Metadata.traits")}
  ret i1 true
call:
  ret i1 false
}}

define internal void @address_state(ptr %args, ptr %frame) {{
  {_field("context", "ptr", "frame", "CallFrame.context")}
  {_put("ptr %context", "args", "State.context")}
  {_put(f"i32 {_INSTANTIATE_STAGE}", "args", "State.stage")}
  {_put(f"ptr @{STATE_TYPE}", "args", "State.type_id")}
  ret void
}}

define ptr @{INSTANTIATE}(ptr %frame) {{
entry:
  {_new("failure", layouts.CreateError)}
  {_new("args", layouts.State)}
  %request = alloca i8, i64 {ctypes.sizeof(layouts.Request)}, align 8
  %is_query = call i1 @answer_query(ptr %frame)
  br i1 %is_query, label %exit, label %load
load:
  {_field("api", "ptr", "frame", "CallFrame.api")}
  {_field("attributes", "ptr", "frame", "CallFrame.attributes.items")}
  %code = load ptr, ptr %attributes
  {_put("ptr %code", "request", "Request.code")}
  {_put("ptr null", "request", "Request.entry")}
  {_put("ptr @unlinked", "request", "Request.refusal")}
  call void @{LOAD}(ptr %request)
  {_field("item", "ptr", "request", "Request.entry")}
  %failed = icmp eq ptr %item, null
  br i1 %failed, label %refuse, label %keep
keep:
  call void @address_state(ptr %args, ptr %frame)
  {_put("ptr %item", "args", "State.state")}
  {_field("set", "ptr", "api", "Api.State_Set")}
  %status = call ptr %set(ptr %args)
  ret ptr %status
refuse:
  {_field("create", "ptr", "api", "Api.Error_Create")}
  {_field("message", "ptr", "request", "Request.refusal")}
  {_put("ptr %message", "failure", "CreateError.message")}
  {_put(f"i32 {_FAILED_PRECONDITION}", "failure", "CreateError.code")}
  %error = call ptr %create(ptr %failure)
  ret ptr %error
exit:
  ret ptr null
}}

define ptr @{EXECUTE}(ptr %frame) {{
entry:
  {_new("args", layouts.State)}
  %is_query = call i1 @answer_query(ptr %frame)
  br i1 %is_query, label %exit, label %find
find:
  call void @address_state(ptr %args, ptr %frame)
  {_field("api", "ptr", "frame", "CallFrame.api")}
  {_field("get", "ptr", "api", "Api.State_Get")}
  %error = call ptr %get(ptr %args)
  %found = icmp eq ptr %error, null
  br i1 %found, label %run, label %exit
run:
  {_field("item", "ptr", "args", "State.state")}
  {_field("handler", "ptr", "item", "Entry.handler")}
  %status = call ptr %handler(ptr %frame)
  ret ptr %status
exit:
  %result = phi ptr [null, %entry], [%error, %find]
  ret ptr %result
}}

define void @{RELEASE}(ptr %item) {{
  {_at("released.at", "item", "Entry.released")}
  atomicrmw add ptr %released.at, i64 1 release
  ret void
}}
"""


def _idler(machine: Machine) -> str:
    """What a thread does each time that it finds it must go on waiting."""
    pause = "llvm.x86.sse2.pause()" if machine.is_x86 else "llvm.aarch64.isb(i32 15)"
    # Windows sleeps for no less than 15 ms, which is longer than most calls take.
    yields = "SwitchToThread()" if machine.is_windows else "sched_yield()"
    sleeps = yields if machine.is_windows else "usleep(i32 50)"
    declarations = {f"void @{pause}", f"i32 @{yields}", f"i32 @{sleeps}"}
    declared = "\n".join(f"declare {re.sub(r' [0-9]+', '', x)}" for x in sorted(declarations))
    return f"""\
{declared}

define void @{IDLE}(i64 %tries) {{
entry:
  %is_short = icmp slt i64 %tries, {_SPINS}
  br i1 %is_short, label %spin, label %rest
spin:
  call void @{pause}
  ret void
rest:
  %is_long = icmp sgt i64 %tries, {_YIELDS}
  br i1 %is_long, label %sleep, label %yield
yield:
  call i32 @{yields}
  ret void
sleep:
  call i32 @{sleeps}
  ret void
}}
"""


def _library_caller() -> str:
    """Call a handler on the data at some addresses. Threads share the frame, so it is copied."""
    frame, buffer = map(ctypes.sizeof, (layouts.CallFrame, layouts.FfiBuffer))
    return f"""\
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define ptr @{REFUSE}(ptr %args) {{
  ret ptr %args
}}

define ptr @{CALL_LIBRARY}(ptr %call, ptr %addresses, i64 %count) {{
entry:
  %frame = alloca i8, i64 {frame}, align 8
  %buffers = alloca [{buffer} x i8], i64 %count, align 8
  %items = alloca ptr, i64 %count
  call void @llvm.memcpy.p0.p0.i64(ptr %frame, ptr %call, i64 {frame}, i1 false)
  {_field("blanks", "ptr", "call", "LibraryCall.buffers")}
  br label %copy
copy:
  %i = phi i64 [0, %entry], [%next, %copy]
  %blank = getelementptr [{buffer} x i8], ptr %blanks, i64 %i
  %buffer = getelementptr [{buffer} x i8], ptr %buffers, i64 %i
  call void @llvm.memcpy.p0.p0.i64(ptr %buffer, ptr %blank, i64 {buffer}, i1 false)
  %address = getelementptr ptr, ptr %addresses, i64 %i
  %data = load ptr, ptr %address
  {_put("ptr %data", "buffer", "FfiBuffer.data")}
  %item = getelementptr ptr, ptr %items, i64 %i
  store ptr %buffer, ptr %item
  %next = add i64 %i, 1
  %left = icmp slt i64 %next, %count
  br i1 %left, label %copy, label %run
run:
  {_field("n_args", "i64", "frame", "CallFrame.args.size")}
  %results = getelementptr ptr, ptr %items, i64 %n_args
  {_put("ptr %items", "frame", "CallFrame.args.items")}
  {_put("ptr %results", "frame", "CallFrame.results.items")}
  {_field("handler", "ptr", "call", "LibraryCall.handler")}
  %error = call ptr %handler(ptr %frame)
  ret ptr %error
}}
"""


def launcher(machine: Machine) -> str:
    """The module that all kernels share."""
    return f"""\
{_stages()}
{_idler(machine)}
{pace.functions(machine)}
{_library_caller()}
declare ptr @calloc(i64, i64)
declare void @free(ptr)

define internal void @wait(ptr %job, i64 %count) {{
entry:
  {_at("done.at", "job", "Job.tickets_done")}
  br label %test
test:
  %tries = phi i64 [{_SPINS}, %entry], [%more, %pause]
  %more = add i64 %tries, 1
  %done = load atomic i64, ptr %done.at acquire, align 8
  %ready = icmp sge i64 %done, %count
  br i1 %ready, label %exit, label %pause
pause:
  call void @{IDLE}(i64 %tries)
  br label %test
exit:
  ret void
}}

define internal void @work(ptr %job) {{
entry:
  {_at("threads.at", "job", "Job.threads")}
  %thread = atomicrmw add ptr %threads.at, i64 1 monotonic
  {_at("done.at", "job", "Job.tickets_done")}
  {_field("task", "ptr", "job", "Job.task")}
  {_field("table", "ptr", "job", "Job.buffers")}
  {_field("end0", "i64", "job", "Job.end0")}
  {_field("end1", "i64", "job", "Job.end1")}
  {_field("end2", "i64", "job", "Job.end2")}
  br label %take
take:
  {_at("next.at", "job", "Job.next_ticket")}
  %ticket = atomicrmw add ptr %next.at, i64 1 monotonic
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
  {_at("owners.at", "job", "Job.owners")}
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
  %item = getelementptr ptr, ptr %buffers, i64 %i
  %buffer = load ptr, ptr %item
  {_field("data", "ptr", "buffer", "FfiBuffer.data")}
  %slot = getelementptr ptr, ptr %table, i64 %i
  store ptr %data, ptr %slot
  %next = add i64 %i, 1
  br label %test
exit:
  ret void
}}

define internal void @summon(ptr %frame, ptr %job) {{
entry:
  {_new("args", layouts.ScheduleTask)}
  {_new("unwanted", layouts.DestroyError)}
  {_field("api", "ptr", "frame", "CallFrame.api")}
  {_field("context", "ptr", "frame", "CallFrame.context")}
  {_field("destroy", "ptr", "api", "Api.Error_Destroy")}
  {_field("schedule", "ptr", "api", "Api.ThreadPool_Schedule")}
  {_put("ptr %context", "args", "ScheduleTask.context")}
  {_put("ptr @help", "args", "ScheduleTask.task")}
  {_put("ptr %job", "args", "ScheduleTask.data")}
  %error = call ptr %schedule(ptr %args)
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %exit, label %no_pool
no_pool:
  {_put("ptr %error", "unwanted", "DestroyError.error")}
  call void %destroy(ptr %unwanted)
  call void @leave(ptr %job)
  br label %exit
exit:
  ret void
}}

define void @{LAUNCH}(ptr %frame, ptr %prepare, ptr %task,
    i64 %planned, i64 %end0, i64 %end1, i64 %end2) {{
entry:
  %threads.at = alloca i64
  store i64 %planned, ptr %threads.at
  {_field("n_args", "i64", "frame", "CallFrame.args.size")}
  {_field("args", "ptr", "frame", "CallFrame.args.items")}
  {_field("n_results", "i64", "frame", "CallFrame.results.size")}
  {_field("results", "ptr", "frame", "CallFrame.results.items")}
  %count = add i64 %n_args, %n_results
  %table = alloca ptr, i64 %count
  %second = getelementptr ptr, ptr %table, i64 %n_args
  call void @collect(ptr %table, ptr %args, i64 %n_args)
  call void @collect(ptr %second, ptr %results, i64 %n_results)
  call void %prepare(ptr %table, ptr %threads.at)
  %threads = load i64, ptr %threads.at
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %serial, label %allocate
allocate:
  %job = call ptr @calloc(i64 1, i64 {ctypes.sizeof(layouts.Job)})
  %failed = icmp eq ptr %job, null
  br i1 %failed, label %serial, label %share
serial:
  %ticket = phi i64 [0, %entry], [0, %allocate], [%next, %serial]
  call void %task(ptr %table, i64 %ticket, i64 0)
  %next = add i64 %ticket, 1
  %left = icmp slt i64 %next, %end2
  br i1 %left, label %serial, label %exit
share:
  {_put("i64 %threads", "job", "Job.owners")}
  {_put("ptr %task", "job", "Job.task")}
  {_put("ptr %table", "job", "Job.buffers")}
  {_put("i64 %end0", "job", "Job.end0")}
  {_put("i64 %end1", "job", "Job.end1")}
  {_put("i64 %end2", "job", "Job.end2")}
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

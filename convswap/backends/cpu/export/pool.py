"""The code of a handle's threads, which run every program once for each round of images."""

from convswap.backends.cpu.codegen.values import Int, Pointer
from convswap.backends.cpu.export.bundle import Bundle, Handle, Worker, calls_of, worker_start
from convswap.backends.cpu.export.function import Callee, Function

SEQUENCER = Callee("convswap.sequencer", "void", ("ptr", "i64", "i64"))
_SERVE = Callee("convswap.serve", "ptr", ("ptr",))
# Waking a thread takes tens of microseconds, which calls in quick succession need not pay.
_AWAKE_NANOSECONDS = 500_000
_CLOCK_MONOTONIC, _SIG_SETMASK, _SIGSET_BYTES = 1, 2, 128


def worker_source(bundle: Bundle) -> str:
    f = Function(bundle.target, _SERVE)
    worker = f.arguments[0].pointer("i64")
    handle = worker[Worker.HANDLE].pointer("i64")
    with f.loop() as stop_if:
        _wait(f, worker + Worker.SEMAPHORE)
        stop_if(handle[Handle.TEAM].equals(0))
        _work(f, bundle, handle, worker[Worker.NUMBER])
        f.atomic("add", handle + Handle.FINISHED, 1)
    return f.source()


def start_workers(f: Function, bundle: Bundle, handle: Int, threads: Int) -> None:
    """As many as can be started. They block all signals, which are the application's."""
    fields, blocked, before = (
        handle.pointer("i64"),
        f.buffer(_SIGSET_BYTES),
        f.buffer(_SIGSET_BYTES),
    )
    fields[Handle.THREADS], fields[Handle.PROCESS] = 1, f.run("getpid")
    f.run("sigfillset", blocked)
    f.run("pthread_sigmask", _SIG_SETMASK, blocked, before)
    with f.loop() as stop_if:
        number = fields[Handle.THREADS]
        stop_if(number.equals(threads))
        worker = fields + worker_start(bundle, number)
        worker[Worker.HANDLE], worker[Worker.NUMBER] = handle, number
        f.run("sem_init", worker + Worker.SEMAPHORE, 0, 0)
        stop_if(f.run("pthread_create", worker + Worker.THREAD, 0, f.address(_SERVE), worker) > 0)
        fields[Handle.THREADS] = number + 1
    f.run("pthread_sigmask", _SIG_SETMASK, before, 0)


def live_threads(f: Function, handle: Pointer) -> Int:
    """A forked child has its parent's handles, but none of their workers."""
    same_process = f.run("getpid").equals(handle[Handle.PROCESS])
    return f.select(same_process, handle[Handle.THREADS], f.integer(1))


def run_round(f: Function, bundle: Bundle, handle: Pointer, team: Int) -> None:
    """Ends only when no worker reads the calls any more."""
    handle[Handle.TEAM], handle[Handle.FINISHED] = team, 0
    for number in f.range(1, team):
        f.run("sem_post", handle + worker_start(bundle, number) + Worker.SEMAPHORE)
    _work(f, bundle, handle, f.integer(0))
    with f.loop() as stop_if:
        stop_if(f.atomic("add", handle + Handle.FINISHED, 0).equals(team - 1))
        f.run("sched_yield")  # they have all arrived, and have only to say so


def stop_workers(f: Function, bundle: Bundle, handle: Pointer) -> None:
    handle[Handle.TEAM] = 0
    for number in f.range(1, live_threads(f, handle)):
        worker = handle + worker_start(bundle, number)
        f.run("sem_post", worker + Worker.SEMAPHORE)
        f.run("pthread_join", worker[Worker.THREAD], 0)
        f.run("sem_destroy", worker + Worker.SEMAPHORE)


def _work(f: Function, bundle: Bundle, handle: Pointer, thread: Int) -> None:
    """The sequencer returns when all its work is done, so the next program finds its inputs."""
    for launch, call in zip(bundle.launches, calls_of(bundle, handle), strict=True):
        with f.when(handle[Handle.SIZE].equals(launch.size)):
            f.run(SEQUENCER, call, thread, handle[Handle.TEAM])


def _wait(f: Function, semaphore: Pointer) -> None:
    time = f.stack("i64", 2)

    def now() -> Int:
        f.run("clock_gettime", _CLOCK_MONOTONIC, time)
        return time[0] * 10**9 + time[1]

    bedtime = now() + _AWAKE_NANOSECONDS
    with f.loop() as stop_if:
        for awake in f.either(now() < bedtime):
            stop_if(f.run("sem_trywait" if awake else "sem_wait", semaphore).equals(0))
        f.run("sched_yield")

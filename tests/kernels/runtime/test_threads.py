SCRIPT = """
import gc, time
from concurrent.futures import ThreadPoolExecutor
from autotune_kernels.kv_cache.append_kernel import append_kernel
import autotune_kernels.runtime.launching


def parse(depth):
    return parse(depth - 1) if depth else append_kernel.parse().body[0].name


gc.callbacks.append(lambda *_: time.sleep(1e-4))  # as a finalizer may, it lets another thread run
gc.set_threshold(100, 10**6, 10**6)
with ThreadPoolExecutor(4) as threads:
    print(*set(threads.map(parse, range(40))))
"""


def test_threads_may_parse_kernels_while_garbage_is_collected(run_compiling):
    assert run_compiling("-c", SCRIPT).split() == ["append_kernel"]

import gc
import multiprocessing
import threading

from feedline.data.loader.activity import ThreadWatch


def test_looking_at_a_thread_never_waits_for_the_garbage_collector():
    def look_amid_garbage():
        watch = ThreadWatch()
        for threshold in range(1, 200):
            gc.collect(0)
            gc.set_threshold(threshold % 20 + 1)
            cycle = [threading.local()]
            cycle.append(cycle)
            del cycle
            watch.seconds_in_collective({})
        assert gc.isenabled()

    (child := multiprocessing.get_context("fork").Process(target=look_amid_garbage)).start()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0

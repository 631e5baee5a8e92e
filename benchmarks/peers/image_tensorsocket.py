"""The image sweep on TensorSocket: one producer, and all trials at once as its consumers."""

import multiprocessing
import signal
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import image_workload as workload
import torch
from tensorsocket import consumer, producer

# The producer would listen on every address, and has no argument to say otherwise.
producer.LOCALHOST = consumer.LOCALHOST = "tcp://127.0.0.1"


def free_ports():
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        data, acknowledgements, *heart = (server.getsockname()[1] for server in servers)
    return {"port": data, "ack_port": acknowledgements, "heart_ports": tuple(heart)}


def trial(options, ports, lr, batch_size):
    model, optimizer = workload.learner(lr, options.width)
    batches = consumer.TensorConsumer(**ports, batch_size=batch_size)
    for _ in range(options.epochs):
        workload.epoch(model, optimizer, counted(batches, options.notes))


def counted(batches, notes):
    rows = 0
    for batch in batches:
        rows += len(batch[1])
        yield batch
    with Path(notes).open("a") as file:
        print(rows, file=file)


def main(options):
    # A trial that misses a heartbeat is dropped, and would wait for its batches for ever.
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("TensorSocket did not end in 5 minutes."))
    signal.alarm(300)
    workload.learner(0.1, 1)  # Its imports are then made once, before the forks.
    ports, fork = free_ports(), multiprocessing.get_context("fork")
    trials = [
        fork.Process(target=trial, args=(options, ports), kwargs=point, daemon=True)
        for point in workload.points(options)
    ]
    for process in trials:
        process.start()
    data = workload.Augment(workload.Decode(options))
    loader = torch.utils.data.DataLoader(data, min(workload.BATCH_SIZES), shuffle=True)
    ratio = max(workload.BATCH_SIZES) // min(workload.BATCH_SIZES)
    batches = producer.TensorProducer(loader, **ports, producer_batch_size=ratio)
    while len(batches.hb.consumers) < len(trials):  # One that joins late would miss an epoch.
        time.sleep(0.05)
    for _ in range(options.epochs):
        for _ in batches:
            pass
    for process in trials:
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    main(workload.arguments())

"""Measure the CPU time that a split encoder actor spends on each window when its model takes no time.

python -m tests.manual.encoder_overhead [DETECTOR]

The actor is the real one, on embedded Ray. The stand-in model returns the packed maps that the real model computed for
the first batch of that size, so the figure excludes torch's kernel launches. A second figure omits the maps'
bytes, which Ray copies to its object store in other threads, without the interpreter lock.
"""

import os
import sys
import tempfile
from collections import deque
from dataclasses import fields, replace
from functools import partial

import numpy as np
import psutil

from tda.encoder.remote_extractor import get_request_windows
from tda.pipeline.executor.actors import EncoderActor, RunContext
from tda.pipeline.executor.cluster import connect_ray
from tda.pipeline.options import InputSettings, ResourceSettings
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.workflows.scan.job import ScanJob
from tests.support import prose

WINDOW_COUNT = 100_000


class StandInScanJob(ScanJob):
    def load_model(self, stored_settings, threads):
        from tda.encoder.batches import BATCH_WINDOWS

        model = super().load_model(stored_settings, threads)
        reader, batches_by_size = model._reader, {}
        pack_batch = reader._pack_batch

        def pack_stored_batch(inputs, indices):
            if len(indices) not in batches_by_size:
                batches_by_size[len(indices)] = pack_batch(inputs, indices)()
            # New views keep pickle from sending equal batches of one response only once.
            batch = batches_by_size[len(indices)]
            maps = {
                layer: type(packed)(*(getattr(packed, field.name)[: model.map_rows] for field in fields(packed)))
                for layer, packed in batch.maps.items()
            }
            return partial(replace, batch, window_indices=indices, dense_values=batch.dense_values.view(), maps=maps)

        model.map_rows = None
        reader._pack_batch, reader.batch_windows = pack_stored_batch, BATCH_WINDOWS["cuda"]
        return model


def measure_overhead(detector, directory):
    resources = ResourceSettings(gpus=(0, 0))
    connect_ray(resources)
    import ray

    from tda.pipeline.executor.cpu_tasks import iter_encoded_batches
    from tests.manual import encoder_overhead

    output = OutputDirectory(directory, "scores")
    job = encoder_overhead.StandInScanJob.for_output(StateFile(output), detector)
    context = RunContext("run", job, InputSettings(()), output, resources, check_node=os.getpid)
    encoder = ray.remote(EncoderActor).options(max_concurrency=3).remote(context, "split")
    steps = ray.get(encoder.load_model.remote(None, 1, "cpu"))[1].cpu_step.steps
    tokens = steps.prepare_texts([f"{prose.HUMAN} {prose.MACHINE} " * 4]).tokens._replace(passages=())
    request_windows = get_request_windows(steps.plan, tokens.ids.shape[1])
    request = tokens.select_windows(np.arange(request_windows) % len(tokens.ids))
    [batches] = iter_encoded_batches(encoder, 0, [request])

    process, request_count = psutil.Process(ray.get(encoder.check_node.remote())), WINDOW_COUNT // request_windows
    window_kilobytes = sum(batch.nbytes for batch in batches) / request_windows / 1000
    print(
        f"{steps.plan.topology_head_count} heads, {request_windows} windows a request, {window_kilobytes:.0f} kB each"
    )
    for description in ("with the maps", "without their bytes"):
        deque(iter_encoded_batches(encoder, 0, [request] * 20), maxlen=0)
        start_times = np.array(process.cpu_times()[:2])
        deque(iter_encoded_batches(encoder, 0, [request] * request_count), maxlen=0)
        user_seconds, system_seconds = process.cpu_times()[:2] - start_times
        rate = request_count * request_windows / (user_seconds + system_seconds)
        print(
            f"{description}: {rate:,.0f} windows per CPU-second ({user_seconds:.1f} user, {system_seconds:.1f} system)"
        )
        ray.get(encoder.__ray_call__.remote(lambda actor: setattr(actor._model, "map_rows", 0)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_overhead(sys.argv[1] if sys.argv[1:] else "default", temporary_directory)

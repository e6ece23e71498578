"""Python workers for a Flink task manager on the same host or in the same pod.

Run `python -m pipeline.runners.pool PORT`, and start jobs with
`--environment_type=EXTERNAL --environment_config=localhost:PORT`.
"""

import logging
import sys

from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

from pipeline.runners.patches import grpc_on_loopback

if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.ERROR, force=True)
    with grpc_on_loopback():
        _, server = BeamFnExternalWorkerPoolServicer.start(port=int(sys.argv[1]))
    server.wait_for_termination()

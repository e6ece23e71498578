"""Start Kafka and Flink on this machine, on loopback, with no login and no Docker, until Ctrl-C."""

import argparse
import logging
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from pipeline.broker.local import LocalBroker
from policy_state.errors import EarshotError


def serve(folder: Path, kafka_port: int, flink_port: int) -> None:
    from pipeline.runners.flink import LocalFlink  # Beam logs when imported, so not before logging is set up

    with (
        LocalBroker(folder / "kafka", kafka_port, login=False) as kafka,
        LocalFlink(folder / "flink", flink_port) as flink,
    ):
        print(f'Kafka is ready. In the study file:  [kafka] servers = "{kafka.settings.servers}"')
        print(f"Flink is ready. Add to up, run or replay:  --runner flink --flink_master {flink.master}")
        print(f"Data and logs are in {folder}. Ctrl-C stops both.", flush=True)
        while kafka.pid and flink.processes["jobmanager"].process.poll() is None:
            if flink.processes["taskmanager"].process.poll() is not None:
                print("Flink's task manager has ended. Starting it again.", flush=True)
                flink.start_task_manager()
            time.sleep(1)
        raise EarshotError(f"Kafka or Flink has ended. Their logs are in {folder}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--folder", type=Path, default="earshot-cluster", help="for data, checkpoints and logs")
    parser.add_argument("--kafka-port", type=int, default=9092, help="of the broker")
    parser.add_argument("--flink-port", type=int, default=8081, help="of Flink's REST interface")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    logging.getLogger("pipeline").setLevel(logging.INFO)
    logging.getLogger("kafka").setLevel(logging.CRITICAL)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            serve(arguments.folder, arguments.kafka_port, arguments.flink_port)
    except (EarshotError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()

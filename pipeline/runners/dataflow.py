"""Google Cloud Dataflow."""

import importlib
from contextlib import ExitStack

from apache_beam.options.pipeline_options import SetupOptions, TestOptions

from pipeline.broker import jvm
from pipeline.runners import base
from pipeline.runners.base import JobOptions
from pipeline.runners.java import POM, JavaRunner, JavaServices
from policy_state.errors import EarshotError

# Left out, Beam would ask gcloud for a region, create a bucket, and start workers that lack Earshot.
_REQUIRED = ("project", "region", "temp_location", "sdk_container_image")
_NOT_FOR_WORKERS = ("flink-", "beam-runners-flink", "slf4j-simple")


class DataflowRunner(JavaRunner):
    """Submits a graph, or writes it as a template. Java starts only for a graph that uses Kafka."""

    def __init__(self, job: JobOptions, cleanup: ExitStack) -> None:
        from apache_beam.runners.dataflow import dataflow_runner  # slow, and of no use to the other runners

        super().__init__(job, cleanup)
        base.refuse_unknown(job.unparsed)
        given = job.options.get_all_options()
        if missing := [f"--{name}" for name in _REQUIRED if not given[name]]:
            raise EarshotError(f"Dataflow needs {', '.join(missing)}. See docs/operations.md.")
        if not given["temp_location"].startswith("gs://"):
            raise EarshotError("On Dataflow, --temp_location must be a gs:// address.")
        job.options.view_as(SetupOptions).save_main_session = False
        self._services: JavaServices | None = None
        self.pipeline = self._new_pipeline(dataflow_runner.DataflowRunner())

    def _expansion_service(self) -> str:
        if self._services is None:
            jars = [jar for jar in sorted(jvm.jars(POM).glob("*.jar")) if not jar.name.startswith(_NOT_FOR_WORKERS)]
            self._services = JavaServices(self._folder, [f"--filesToStage={','.join(map(str, jars))}"], heap_mb=512)
            self._cleanup.callback(self._services.close)
        return self._services.wait()

    def _execute(self, reported: base.Reported) -> None:
        try:
            importlib.import_module("apache_beam.runners.dataflow.internal.apiclient")
        except ImportError:
            raise EarshotError(
                "Dataflow needs Google's libraries. In Earshot's folder, run: pip install '.[dataflow]'"
            ) from None
        if not self._job.options.view_as(TestOptions).dry_run:
            for start in self._starts:
                start.commit()
        result = self.pipeline.run()
        if self._services:
            self._services.close()
        try:
            result.wait_until_finish()  # at once for a template, which is only written
        except KeyboardInterrupt:
            result.cancel()
            raise

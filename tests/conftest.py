import os
import shutil
import signal
import uuid

import pytest

# A shell starts background jobs with Ctrl-C ignored, children inherit that, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def java():
    """For tests that start Kafka or Flink."""
    missing = [tool for tool in ("java", "mvn") if shutil.which(tool) is None]
    if missing:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"needs Java 17 and Maven, and {' and '.join(missing)} cannot be found")
    with pytest.MonkeyPatch.context() as patch:
        # Short-lived JVMs never earn back the optimising compiler's time.
        patch.setenv("JDK_JAVA_OPTIONS", "-XX:TieredStopAtLevel=1")
        yield


@pytest.fixture(scope="session")
def broker(java, tmp_path_factory):
    """The KafkaSettings of a real broker that all tests share, so each names its own study."""
    from pipeline.broker.local import LocalBroker

    with LocalBroker(tmp_path_factory.mktemp("kafka")) as local:
        yield local.settings


@pytest.fixture
def topics(broker):
    """The topics of a new study on that broker."""
    from pipeline.broker.topics import Topics, ensure_topics

    topics = Topics(uuid.uuid4().hex)
    ensure_topics(broker, topics)
    return topics

"""A real broker set up as a firm's would be: a listener for each login, an authoriser, and a policy for new topics."""

import datetime
import ipaddress
import json
import os
import re
import subprocess
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from kafka import admin as kafka_admin
from kafka.net.sasl import get_sasl_mechanism
from msgspec.structs import replace

from pipeline.broker import clients, jvm, logins
from pipeline.broker.clients import BrokerError
from pipeline.broker.local import POM, LocalBroker
from pipeline.broker.topics import Topics, check_topics, ensure_topics
from pipeline.config.kafka import KafkaSettings
from pipeline.runners.java import java_settings
from tests.deploy import toy
from tests.pipeline.broker.oauth import public_keys, token_for, token_server
from tests.pipeline.studies import wait_for
from tests.support import earshot

pytestmark = pytest.mark.kafka

PASSWORD = "correct horse $battery;"
MODULES = "org.apache.kafka.common.security"


def write_identity(folder, name):
    """A self-signed certificate for 127.0.0.1, alone in NAME.crt and with its key in NAME.pem."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    day = datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / f"{name}.crt").write_bytes(certificate)
    (folder / f"{name}.pem").write_bytes(secret + certificate)


def documented_rights(user):
    for kind, operations in {"TOPIC": ["READ", "WRITE", "CREATE", "DESCRIBE_CONFIGS"], "GROUP": ["READ"]}.items():
        prefixed = kafka_admin.ACLResourcePatternType.PREFIXED
        resource = kafka_admin.ResourcePattern(kafka_admin.ResourceType[kind], "earshot.", prefixed)
        for operation in operations:
            allow = kafka_admin.ACLPermissionType.ALLOW
            yield kafka_admin.ACL(user, "*", kafka_admin.ACLOperation[operation], allow, resource)


@contextmanager
def broker_reading(folder):
    """Let a broker that starts now take its policy for new topics, and the keys of the OAuth server, from a folder."""
    jars = str(jvm.jars(POM) / "*")
    javac = Path(jvm.java()).with_name("javac")
    subprocess.run([javac, "-cp", jars, "-d", folder, Path(__file__).with_name("ManagedPolicy.java")], check=True)
    command, keys = jvm.java_command, (folder / "keys.json").as_uri()
    options = ["-cp", f"{jars}{os.pathsep}{folder}", f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={keys}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jvm, "java_command", lambda *given: [*command(*given), *options])
        yield


@pytest.fixture(scope="module")
def tokens():
    with token_server(PASSWORD) as server:
        yield server


@pytest.fixture(scope="module")
def secured(java, tokens, tmp_path_factory):
    """Settings that work, by the way in which they log in."""
    folder = tmp_path_factory.mktemp("secured")
    for name in ("broker", "client"):
        write_identity(folder, name)
    (folder / "password").write_text(PASSWORD + "\r\n")
    (folder / "keys.json").write_text(public_keys())
    ports = dict(zip(("LOCAL", "CONTROLLER", "SASL", "SASLTLS", "MUTUAL", "OAUTH"), jvm.free_ports(6), strict=True))
    users = f'{MODULES}.plain.PlainLoginModule required user_ada="{PASSWORD}" user_guest="{PASSWORD}";'
    properties = {
        "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items()),
        "controller.quorum.voters": f"1@127.0.0.1:{ports['CONTROLLER']}",
        "listener.security.protocol.map": (
            "LOCAL:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL:SASL_PLAINTEXT,SASLTLS:SASL_SSL,MUTUAL:SSL,OAUTH:SASL_SSL"
        ),
        "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl.plain.sasl.jaas.config": users,
        "listener.name.sasltls.sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.sasltls.scram-sha-512.sasl.jaas.config": f"{MODULES}.scram.ScramLoginModule required;",
        "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.oauth.oauthbearer.sasl.jaas.config": f"{MODULES}.oauthbearer.OAuthBearerLoginModule required;",
        "listener.name.oauth.oauthbearer.sasl.server.callback.handler.class": (
            f"{MODULES}.oauthbearer.OAuthBearerValidatorCallbackHandler"
        ),
        "sasl.oauthbearer.jwks.endpoint.url": (folder / "keys.json").as_uri(),
        "sasl.oauthbearer.expected.audience": "kafka",
        "sasl.oauthbearer.clock.skew.seconds": "0",
        "listener.name.oauth.oauthbearer.connections.max.reauth.ms": "3600000",
        "create.topic.policy.class.name": "ManagedPolicy",
        "listener.name.mutual.ssl.client.auth": "required",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(folder / "broker.pem"),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": str(folder / "client.crt"),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:CN=client",
    }
    servers = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
    tls = {"tls": True, "tls_ca_file": str(folder / "broker.crt")}
    (folder / "token").write_text(token_for("ada") + "\n")
    oauth = {"servers": servers["OAUTH"], "sasl": "OAUTHBEARER", **tls}
    with ExitStack() as stack:
        with broker_reading(folder):
            local = stack.enter_context(
                LocalBroker(folder / "kafka", ports["LOCAL"], login=False, properties=properties)
            )
        with clients.admin(local.settings) as admin:
            admin.alter_user_scram_credentials(
                [kafka_admin.UserScramCredentialUpsertion("ada", kafka_admin.ScramMechanism.SCRAM_SHA_512, PASSWORD)]
            )
            assert not admin.create_acls(list(documented_rights("User:ada")))["failed"]
        yield {
            "administrator": local.settings,
            "oauth": KafkaSettings(
                token_url=tokens.url,
                username="ada",
                password_env="KAFKA_SECRET",
                scope="kafka",
                extensions={"logicalCluster": "one"},
                **oauth,
            ),
            "token": KafkaSettings(password_file=str(folder / "token"), **oauth),
            "plain": KafkaSettings(servers=servers["SASL"], sasl="PLAIN", username="ada", password_env="KAFKA_SECRET"),
            "scram": KafkaSettings(
                servers=servers["SASLTLS"],
                sasl="SCRAM-SHA-512",
                username="ada",
                password_file=str(folder / "password"),
                **tls,
            ),
            "mutual": KafkaSettings(servers=servers["MUTUAL"], tls_client_file=str(folder / "client.pem"), **tls),
        }


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("KAFKA_SECRET", PASSWORD)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("OLD_TOKEN", token_for("ada", seconds=-5))
    monkeypatch.setenv("WRONG_SECRET", "not " + PASSWORD)


@pytest.mark.parametrize("login", ["plain", "scram", "mutual", "oauth", "token"])
def test_a_record_goes_there_and_back(secured, login):
    kafka, topics = secured[login], Topics(uuid.uuid4().hex)
    ensure_topics(kafka, topics)
    with closing(clients.producer(kafka)) as writer, closing(clients.consumer(kafka, topics.posts)) as reader:
        writer.send(topics.posts, b"hello").get(30)
        assert next(reader).value == b"hello"
    assert "horse" not in str(java_settings(kafka))


@pytest.mark.parametrize(
    ("login", "changes", "complaint"),
    [
        ("plain", {"password_env": "WRONG_SECRET"}, "wrong user name or password. Check the one in WRONG_SECRET"),
        ("scram", {"password_env": "WRONG_SECRET", "password_file": None}, "wrong user name or password"),
        ("plain", {"password_env": "UNSET_SECRET"}, "UNSET_SECRET holds no Kafka password"),
        ("scram", {"password_file": "/absent"}, "Cannot read kafka.password_file /absent"),
        ("oauth", {"password_env": "WRONG_SECRET"}, r"gave no token to the client ada \(status 401"),
        ("oauth", {"scope": "other"}, "refused the OAUTHBEARER login.*invalid_token"),
        ("token", {"password_env": "OLD_TOKEN", "password_file": None}, "refused the OAUTHBEARER login"),
        ("plain", {"username": "guest"}, "guest is not authorised"),
        ("plain", {"sasl": "SCRAM-SHA-256"}, "does not take SASL SCRAM-SHA-256"),
        ("plain", {"sasl": None, "username": None, "password_env": None}, "need a login"),
        ("plain", {"tls": True}, "did not complete a TLS handshake"),
        ("scram", {"tls": False, "tls_ca_file": None}, "expects TLS"),
        ("scram", {"tls_ca_file": None}, "certificate that is not trusted"),
        ("mutual", {"tls_client_file": None}, "kafka.tls_client_file"),
    ],
)
def test_a_refusal_names_its_cause(secured, login, changes, complaint, monkeypatch):
    # The others show only when time runs out.
    if not re.search("wrong|authorised|does not take|token|refused", complaint):
        monkeypatch.setattr(clients, "CONNECT_SECONDS", 1)
    with pytest.raises(BrokerError, match=complaint) as raised:
        ensure_topics(replace(secured[login], **changes), Topics("refused"))
    assert "horse" not in str(raised.value)


def test_a_connection_outlives_its_token(secured, tokens, monkeypatch):
    monkeypatch.setattr(tokens, "lifetime", 4)
    logins._oauth_client.cache_clear()
    kafka, topics, before = secured["oauth"], Topics(uuid.uuid4().hex), tokens.issued
    ensure_topics(secured["administrator"], topics)
    with closing(clients.producer(kafka)) as writer:
        offsets = [writer.send(topics.results, b"first").get(60).offset]
        time.sleep(5)
        offsets.append(writer.send(topics.results, b"second").get(60).offset)
    assert offsets == [0, 1]
    assert tokens.issued - before > 1


def test_msk_iam_signs_with_the_keys_in_the_environment(secured, monkeypatch):
    """Only Amazon's brokers take this login, so the real one here must say that it does not."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "DUMMYKEY",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    kafka = replace(secured["scram"], sasl="AWS_MSK_IAM", username=None, password_file=None)
    with pytest.raises(BrokerError, match="Set AWS_DEFAULT_REGION"):
        clients.producer(kafka)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    signed = json.loads(get_sasl_mechanism(kafka.sasl)(host="127.0.0.1", **logins.login_options(kafka)).auth_bytes())
    assert re.fullmatch(r"DUMMYKEY/\d{8}/eu-west-1/kafka-cluster/aws4_request", signed["x-amz-credential"])
    with pytest.raises(BrokerError, match="does not take SASL AWS_MSK_IAM"):
        clients.producer(kafka)
    with pytest.raises(BrokerError, match="Use the local runner"):
        java_settings(kafka)


def test_nothing_that_a_service_forbids_is_forced(secured):
    kafka, topics = replace(secured["plain"], events=True, retention_days=30), Topics("managed")
    with pytest.raises(
        BrokerError, match=r"retention.ms is 604800000 and must be 2592000000.*kafka.retention_days = 7\."
    ):
        ensure_topics(kafka, topics)
    kafka = replace(kafka, retention_days=None)
    with pytest.raises(BrokerError, match="k is 20,000, but Kafka's messages may have 1,048,588 bytes"):
        ensure_topics(kafka, topics, k=20_000)
    with pytest.raises(BrokerError, match=r"segment\.ms cannot be 5"):
        ensure_topics(replace(kafka, topic={"segment.ms": 5}), topics)
    forbidden, limited = check_topics(kafka, topics, k=5000)
    assert "segment.ms" in forbidden
    assert "payloads over 262,147 are cut" in limited
    with clients.admin(secured["administrator"]) as admin:
        assert [name for name in admin.list_topics() if "managed" in name] == [topics.leases]
    for _ in range(2):
        assert ensure_topics(kafka, topics, k=5000) == replace(kafka, max_message_bytes=1_048_588)


def test_check_finds_a_right_that_is_missing(secured):
    topics = Topics("closed")
    ensure_topics(secured["administrator"], topics)
    resource = kafka_admin.ResourcePattern(kafka_admin.ResourceType.TOPIC, topics.control)
    denial = kafka_admin.ACL(
        "User:ada", "*", kafka_admin.ACLOperation.WRITE, kafka_admin.ACLPermissionType.DENY, resource
    )
    assert check_topics(secured["plain"], topics) == []
    with clients.admin(secured["administrator"]) as admin:
        admin.create_acls([denial])
        wait_for(lambda: admin.describe_acls(denial)[0], "the denial")
    with pytest.raises(BrokerError, match=r"closed\.control\. Ask for WRITE"):
        check_topics(secured["plain"], topics)


def test_check_tries_a_write_before_the_topics_exist(secured):
    prefixed = kafka_admin.ACLResourcePatternType.PREFIXED
    resource = kafka_admin.ResourcePattern(kafka_admin.ResourceType.TOPIC, "earshot.unwritable.", prefixed)
    denial = kafka_admin.ACL(
        "User:ada", "*", kafka_admin.ACLOperation.WRITE, kafka_admin.ACLPermissionType.DENY, resource
    )
    with clients.admin(secured["administrator"]) as admin:
        admin.create_acls([denial])
        wait_for(lambda: admin.describe_acls(denial)[0], "the denial")
    with pytest.raises(BrokerError, match=r"(?i)not authorised"):
        check_topics(secured["plain"], Topics("unwritable"))


def test_the_command_says_that_the_password_is_wrong(secured, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text(
        f'keywords = ["a"]\n[source]\ntype = "recording"\nfiles = ["posts.jsonl"]\n[kafka]\n'
        f'servers = "{secured["plain"].servers}"\nsasl = "PLAIN"\nusername = "ada"\npassword_env = "WRONG_SECRET"\n'
    )
    said = earshot("archive", study, expect=2).stderr
    assert "wrong user name or password" in said
    assert "horse" not in said


def test_a_password_that_java_would_misread_is_refused(secured, monkeypatch):
    monkeypatch.setenv("KAFKA_SECRET", 'quoted "horse"')
    with pytest.raises(BrokerError, match="no double quote"):
        java_settings(secured["plain"])


@pytest.mark.flink
@pytest.mark.parametrize(
    "login", ["scram", *(pytest.param(way, marks=pytest.mark.soak) for way in ("plain", "mutual", "oauth", "token"))]
)
def test_flink_logs_in_and_stores_no_secret(secured, login, tmp_path, monkeypatch):
    """Also Flink without a cluster, a start time that some partitions have not reached, and a worker's own error."""
    kafka, topics = secured[login], Topics(uuid.uuid4().hex)
    ensure_topics(kafka, topics)
    with closing(clients.producer(kafka)) as writer:
        for partition, stamp in [(0, 10), (0, 20), (1, 10)]:
            writer.send(topics.posts, b"quiet", partition=partition, timestamp_ms=stamp)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    options = ["--runner=flink", "--checkpointing_interval=1000"]
    with toy.running(kafka, topics, *options, since_ms=20, stderr=subprocess.PIPE) as job:
        assert [job.ask(b"%d" % partition, partition) for partition in range(3)] == [2, 3, 4]
        wait_for(lambda: any(tmp_path.rglob("_metadata")), "a checkpoint")
        found = subprocess.run(["grep", "-rls", "correct horse", tmp_path], capture_output=True, text=True)
        assert found.stdout == ""
        assert toy.listening(job.process.pid) == {"127.0.0.1"}
        job.writer.send(topics.posts, b"fail")
        said = job.process.communicate(timeout=120)[1]
    assert said.endswith("Error: The toy was told to fail.\nTell it something else.\n")
    assert "Traceback" not in said

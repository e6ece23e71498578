"""The Flex Template's entry point: `earshot run`, with the study given as a template parameter."""

import argparse
import os
import sys

from pipeline.cli import main


def export_secrets(pairs: str) -> None:
    """Set each NAME=VERSION from Secret Manager, since anyone who sees the job sees its parameters."""
    from google.cloud import secretmanager

    client = secretmanager.SecretManagerServiceClient()
    for pair in pairs.split(";"):
        name, _, version = pair.strip().partition("=")
        if not (name.isidentifier() and version.startswith("projects/")):
            sys.exit("Error: secrets takes NAME=projects/PROJECT/secrets/SECRET/versions/VERSION, not a secret itself.")
        os.environ[name] = client.access_secret_version(name=version).payload.data.decode().rstrip("\r\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--study", required=True)
    parser.add_argument("--secrets")
    parameters, beam_options = parser.parse_known_args()
    if parameters.secrets:
        export_secrets(parameters.secrets)
    sys.argv[1:] = ["run", parameters.study, *beam_options]
    main()

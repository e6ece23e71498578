"""The Flex Template's entry point: `earshot run`, with the study given as a template parameter."""

import argparse
import sys

from pipeline.cli import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--study", required=True)
    parameters, beam_options = parser.parse_known_args()
    sys.argv[1:] = ["run", parameters.study, *beam_options]
    main()

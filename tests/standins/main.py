#!/usr/bin/env python3
"""Runs the stand-in whose name the link to this file has."""

import importlib
import os
import sys

MODULES = {"q": "pbs", "b": "lsf", "j": "launchers", "m": "launchers", "s": "containers", "p": "containers"}

if __name__ == "__main__":
    sys.dont_write_bytecode = True
    name = os.path.basename(sys.argv[0])
    sys.exit(getattr(importlib.import_module(MODULES[name[0]]), name.replace("-", "_"))(sys.argv[1:]))

"""Shifter and podman-hpc. The pretend image is this machine, with variables of its own."""

import os
import signal
import subprocess
import sys

import jobs

IMAGE = "registry/image:1"
OF_THE_IMAGE = {"OF_THE_IMAGE": "image", "PYTHONPATH": "/of/the/image", "PATH": "/usr/bin:/bin"}


def shifter(arguments):
    """It becomes the command. The image's variables win over the host's."""
    options, command = _split(arguments[: arguments.index("--")]), arguments[arguments.index("--") + 1 :]
    known, _ = jobs.parse_options(options, ("--image", "--module"))
    if known["--image"] != [IMAGE]:
        sys.exit("FAILED to lookup docker image")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.chdir("/")
    os.execvpe(command[0], command, os.environ | OF_THE_IMAGE)


def podman_hpc(arguments):
    """The container is not its child, gets only the named variables, and is signalled through its first process."""
    start = arguments.index(IMAGE) if IMAGE in arguments else sys.exit("Error: image not known")
    with_value = ("--entrypoint", "--network", "--ipc", "--pid", "--mount", "--env")
    options, _ = jobs.parse_options(_split(arguments[1:start]), with_value, ("--rm", "--interactive", "--gpu"))
    environ = OF_THE_IMAGE | {name: os.environ[name] for name in options["--env"] if name in os.environ}
    if "--gpu" not in options:
        environ = {name: value for name, value in environ.items() if "CUDA_VISIBLE_DEVICES" not in name}
    reader, writer = os.pipe()
    if not os.fork():
        os.setsid()
        if not os.fork():
            first = subprocess.Popen(arguments[start + 1 :], env=environ, cwd="/")
            os.write(writer, b"%d\n" % first.pid)
            os.write(writer, b"%d\n" % first.wait())
        os._exit(0)
    os.close(writer)
    os.wait()
    with os.fdopen(reader) as monitor:
        pid = int(monitor.readline())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        code = int(monitor.readline())
    return code if code >= 0 else 128 - code


def _split(words):
    return [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]

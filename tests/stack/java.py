"""Java programs, with Kafka's jars on the class path."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .downloads import fetch_maven_jars
from .process import Arg, Process

# Starts in half the CPU time, and never reaches full speed.
FAST_START_JVM_FLAGS = (
    "-Xmx512m",
    "-Xss512k",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
)


def build_java_command(
    main: Arg, *args: Arg, jvm: Sequence[str] = FAST_START_JVM_FLAGS
) -> list[Arg]:
    return [
        "java",
        *jvm,
        "-XX:-UsePerfData",
        "-XX:-PrintWarnings",
        "-Djava.net.preferIPv4Stack=true",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "-Dorg.slf4j.simpleLogger.showDateTime=true",
        *("-cp", f"{fetch_maven_jars('kafka')}/*"),
        main,
        *args,
    ]


def run_java(main: Arg, *args: Arg, stdin: str = "") -> str:
    """Run a class, such as org.apache.kafka.tools.AclCommand, and return its output."""
    with Process(build_java_command(main, *args), stdin=stdin) as process:
        return process.check(180)


def run_java_source(source: Path, *args: Arg, stdin: str = "") -> str:
    """Compile and run a single-file program, and return its output."""
    return run_java(source.resolve(), *args, stdin=stdin)


def write_properties(path: Path, properties: Mapping[str, object]) -> Path:
    escaped = {
        name: str(value).replace("\\", "\\\\").replace("\n", "\\n")
        for name, value in properties.items()
    }
    path.write_text("".join(f"{name}={value}\n" for name, value in escaped.items()))
    return path

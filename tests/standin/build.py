"""Builds the stand-in against the CUDA headers that torch installs. Usage: python build.py FOLDER"""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("platlib"))
TOOLKIT = PACKAGES / "nvidia/cu13"
RUNTIME = "libcudart.so.13"
DECLARATION = (
    r"(?:Status_t|Result)\s+(?:[A-Z]+API\s+)?((?:cublas|cusolverDn|cusparse|cufft|nvrtc)\w+)\s*\(([^()]*)\)\s*;"
)
QUESTION = r"(int|size_t)\s*\*\s*([lL]work\w*|work\w*|p?[bB]ufferSize\w*|returnAlgoCount|\w+SizeRet|major|minor)"
ANSWERS = {"major": 13, "minor": 0}


def output(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


def functions_in(*arguments):
    return set(re.findall(r" T (\w+)", output("nm", "--defined-only", *arguments)))


def idle_function(name, parameters):
    """C for a function that succeeds, and does nothing but answer a question about a size or a count."""
    parameters = parameters.split(",")
    answers = [
        f"*({found[1]} *)p{n} = {ANSWERS.get(found[2], 1)};"
        for n, parameter in enumerate(parameters)
        if (found := re.fullmatch(QUESTION, parameter.strip()))
    ]
    return f"int {name}({', '.join(f'void *p{n}' for n in range(len(parameters)))}) {{ {' '.join(answers)} return 0; }}"


def build_idle_libraries(folder):
    """cuBLAS, cuSOLVER, cuSPARSE, cuFFT and NVRTC do not start here. Loaded before torch, this takes their place."""
    headers = ("cublas_api", "cublasLt", "cusolverDn", "cusparse", "cufft", "cufftXt", "nvrtc")
    text = "".join((TOOLKIT / f"include/{name}.h").read_text(errors="ignore") for name in headers)
    declared = dict(re.findall(DECLARATION, re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", text)))
    functions = [idle_function(name, parameters) for name, parameters in declared.items()]
    (folder / "idle.c").write_text("#include <stddef.h>\n" + "\n".join(functions))
    # torch opens NVRTC by this name.
    output("gcc", "-shared", "-fPIC", "-Wl,-soname,libnvrtc.so.13", folder / "idle.c", "-o", folder / "libidle.so")


def build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    includes = [f"-isystem{TOOLKIT}/include", f"-isystem{PACKAGES}/triton/backends/nvidia/include"]
    objects = []
    for source in SOURCES.glob("*.cpp"):
        objects.append(folder / f"{source.stem}.o")
        output("g++", "-std=c++17", "-O1", "-fPIC", "-Wall", "-Werror", *includes, "-c", source, "-o", objects[-1])

    # The frameworks link against every entry point, though they call few.
    declared = set(re.findall(r"^CUresult\s+(cu\w+)", output("gcc", "-E", TOOLKIT / "include/cuda.h"), re.MULTILINE))
    missing = (declared | functions_in("-D", TOOLKIT / "lib" / RUNTIME)) - functions_in(*objects)
    stubs = [f'int {name}() {{ return standin_missing("{name}"); }}\n' for name in sorted(missing)]
    (folder / "missing.c").write_text("int standin_missing(const char *);\n" + "".join(stubs))
    output("gcc", "-fPIC", "-c", folder / "missing.c", "-o", folder / "missing.o")

    (folder / "exports").write_text(f"{RUNTIME} {{ global: cu*; __cuda*; standin_*; local: *; }};")
    linking = f"-Wl,-soname,{RUNTIME},--version-script,{folder}/exports,-Bsymbolic"
    output("g++", "-shared", "-pthread", linking, *objects, folder / "missing.o", "-o", folder / RUNTIME)
    output("ln", "-sf", RUNTIME, folder / "libcuda.so.1")
    output("gcc", "-shared", "-fPIC", SOURCES / "nvml.c", "-o", folder / "libnvidia-ml.so.1")
    build_idle_libraries(folder)


if __name__ == "__main__":
    build(Path(sys.argv[1]))

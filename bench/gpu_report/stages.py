"""The stages of a report, most valuable first."""

from dataclasses import dataclass, field

ENGINE_MODULES = (
    "torch",
    "numpy",
    "msgspec",
    "platformdirs",
    "psutil",
    "rich",
    "safetensors",
    "tqdm",
    "typer",
)
HTTP_MODULES = (
    "aiohttp",
    "fastapi",
    "httptools",
    "jinja2",
    "llguidance",
    "prometheus_client",
    "tokenizers",
    "uvicorn",
    "uvloop",
)
TEST_MODULES = (*HTTP_MODULES, "hypothesis", "pytest", "requests", "transformers", "xdist")
PACKAGE_BY_MODULE = {"xdist": "pytest-xdist", "prometheus_client": "prometheus-client"}


@dataclass(frozen=True)
class Stage:
    title: str
    worker: str  # a module of `workers`
    worker_arguments: dict[str, str] = field(default_factory=dict)
    extra_modules: tuple[str, ...] = ()  # needed beyond ENGINE_MODULES


STAGES = {
    "startup": Stage("Start-up check", "startup"),
    "check": Stage("batchscope check", "check"),
    "http": Stage("Users through HTTP", "serving", extra_modules=HTTP_MODULES),
    "tests": Stage("tests/cuda", "cuda_tests", extra_modules=TEST_MODULES),
    "profile": Stage("Each kernel's share of a step", "steps"),
    "baseline": Stage("Matmul and attention against torch's", "baseline"),
    "int8": Stage("8-bit weights", "steps", {"weights": "int8"}),
    "int4": Stage("4-bit weights", "steps", {"weights": "int4"}),
    "kv-int8": Stage("8-bit KV cache", "steps", {"kv_format": "int8"}),
    "experts": Stage("Mixture of experts", "steps", {"model_option": "experts_model"}),
    "linear-attention": Stage(
        "Linear attention", "steps", {"model_option": "linear_attention_model"}
    ),
}

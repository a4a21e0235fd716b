"""Parses the price options of `plan`: `--usd-per-hour` for GPUs and `--api-price` for an API."""

import contextlib
import math
from typing import NamedTuple

from batchscope.cost_model.hardware import find_gpu
from batchscope.utils.errors import SetupError

MAX_PRICE_USD = 1e9


class ApiPrice(NamedTuple):
    """The prices of a hosted API that self-hosting is compared with."""

    usd_per_million_prompt_tokens: float
    usd_per_million_output_tokens: float


def parse_api_price(text: str) -> ApiPrice:
    """Parse "PROMPT_PRICE,OUTPUT_PRICE". One of the two prices may be 0."""
    with contextlib.suppress(TypeError, ValueError):
        api_price = ApiPrice(*map(float, text.split(",")))
        if all(0 <= usd <= MAX_PRICE_USD for usd in api_price) and any(api_price):
            return api_price
    raise SetupError(
        f"--api-price is {text!r}. Give the dollars for a million prompt tokens and for a million "
        "output tokens, like 0.6,0.8."
    )


def parse_gpu_prices(text: str | None) -> dict[str | None, float]:
    """Return the hourly price by GPU name. The key None holds the price of all other GPUs."""
    if text is None:
        return {}
    price_by_gpu: dict[str | None, float] = {}
    for entry in text.split(","):
        name_text, _, price_text = (part.strip() for part in entry.rpartition("="))
        gpu_name = find_gpu(name_text).name if name_text else None
        try:
            price = float(price_text)
        except ValueError:
            price = math.nan
        if not 0 < price <= MAX_PRICE_USD or gpu_name in price_by_gpu:
            raise SetupError(
                f"--usd-per-hour is {text!r}. Give one price above 0, or one for each GPU, like "
                "h100-sxm=2.5,h200=3.2."
            )
        price_by_gpu[gpu_name] = price
    return price_by_gpu

"""Runs a model so that its backward pass fills a ledger instead of the parameters' gradients."""

from typing import Any

import torch
from torch import Tensor

from . import divisors
from .call import Call
from .interceptor import Interceptor
from .ledger import Ledger
from .plan import Func, Key, Plan, Unplanned, name_of
from .rules import RULES, example_by_example


class Recorder(Interceptor):
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        super().__init__(ledger.parameters)
        self.plan, self.ledger = plan, ledger

    def other(self, func: Func, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        result = func(*args, **kwargs)
        divisors.check(func, args, kwargs, result, self.ledger)
        return result

    def consume(self, key: Key, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        func = key[0]
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        step = self.plan.find(key, tensors, self.ledger.rows)
        if step is None:
            result = func(*args, **kwargs)
            if self.new_gradient_routes(func, args, result):
                raise Unplanned(f"its call of {name_of(func)} changes from batch to batch")
            return result
        if not step.meets_batch:
            return self.derive(key, args, kwargs)
        call = Call(func, args, kwargs, tensors, step, self.sources, self.ledger)
        result = RULES[func](call, *args, **kwargs) if func in RULES else NotImplemented
        return example_by_example(call) if result is NotImplemented else result

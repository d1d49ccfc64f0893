"""Custom op registration with ``torch.library``, and queries about the compiler, autocast and CUDA graph capture.

The Python overhead of the dispatcher and of ``register_autograd`` is significant at training sizes, so eager calls
bypass both. ``python -m bench.dispatch`` measures the gain. The bypass needs two private torch functions, which have no
public equivalent, to detect ``torch.func`` transforms and dispatch modes.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable

# The return type of a backward pass: a gradient or None for each argument of the op.
Gradients = tuple[Tensor | None, ...]

_LIBRARY = torch.library.Library("sdm_fast", "DEF")


def assume_constant_result[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes ``torch.compile`` call ``function`` while tracing, and treat its result as a constant.

    ``torch.compiler.assume_constant_result`` sets the same attribute, but imports Dynamo to do so. That import takes
    seconds, and changes the process's environment variables and warning filters.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def disable_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Returns a context manager that disables autocast on the device of ``tensor``."""
    # Reading `is_cpu` is faster than constructing the device object.
    device_type = "cpu" if tensor.is_cpu else tensor.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()


def is_graph_capturing(device: torch.device) -> bool:
    """Returns whether a CUDA graph is being captured on ``device``, in which case the host must not synchronize."""
    # The CPU device has no index, and reading the index is faster than reading the type.
    return device.index is not None and device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _has_tangent(arguments: Sequence[object]) -> bool:
    """Returns whether any argument is a dual tensor of forward-mode differentiation."""
    if forward_ad._current_level < 0:  # Outside a dual level, which is much quicker to test than each argument.
        return False
    for argument in arguments:
        if isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None:
            return True
    return False


def is_transformed(arguments: Sequence[object]) -> bool:
    """Returns whether the call is under a ``torch.func`` transform or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or _has_tangent(arguments)


def is_traced() -> bool:
    """Returns whether a dispatch mode or ``torch.jit.trace`` is active, and must therefore intercept each op."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch.jit.is_tracing()


def _requires_grad(arguments: Sequence[object]) -> bool:
    """Returns whether autograd must record the call."""
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def can_bypass_dispatcher(*tensors: object) -> bool:
    """Returns whether a call on plain ``tensors`` is invisible to the compiler, tracers, transforms and autograd."""
    return not (torch.compiler.is_compiling() or is_transformed(tensors) or is_traced() or _requires_grad(tensors))


def _create_function_class(name: str, **methods: Callable[..., object]) -> type[torch.autograd.Function]:
    """Creates a ``torch.autograd.Function`` subclass called ``name``, so that profiles and ``grad_fn`` show the op."""
    members = {method_name: staticmethod(method) for method_name, method in methods.items()}
    return cast(type[torch.autograd.Function], type(name, (torch.autograd.Function,), members))


def _create_autograd_function[Result](
    name: str,
    implementation: Callable[..., Result],
    setup_context: Callable[..., None],
    backward: Callable[..., Gradients],
) -> Callable[..., Result]:
    """Wraps ``implementation`` in a ``torch.autograd.Function``, which attaches ``backward`` without the dispatcher."""

    def forward(ctx: Any, *arguments: object) -> Result:
        output = implementation(*arguments)
        setup_context(ctx, arguments, output)
        return output

    return _create_function_class(name, forward=forward, backward=backward).apply


class _RaiseOnSecondDerivative(torch.autograd.Function):
    """The identity on a gradient, linked to the tensors that it depends on so that a second derivative raises.

    ``once_differentiable`` does this for autograd, but nested ``torch.func`` transforms ignore it and would return 0.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, *_sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Saves nothing."""

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("the ops of sdm_fast do not implement a second derivative")

    jvp = backward


def _create_transformable_function[Result](
    name: str,
    dispatched: Callable[..., Result],
    setup_context: Callable[..., None],
    backward: Callable[..., Gradients],
    vmap: Callable[..., object],
) -> Callable[..., Result]:
    """Wraps the op in a ``torch.autograd.Function`` that supports ``torch.func``, at a higher overhead per call."""

    def forward(*arguments: object) -> Result:
        return dispatched(*arguments)

    def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Result) -> None:
        setup_context(ctx, inputs, output)
        ctx.input_tensors = [argument for argument in inputs if isinstance(argument, Tensor)]

    def first_order_backward(ctx: Any, *grad_outputs: Tensor | None) -> Gradients:
        with torch.no_grad():
            gradients = backward(ctx, *grad_outputs)
        sources = ctx.input_tensors + [tensor for tensor in grad_outputs if tensor is not None]
        return tuple(
            None if gradient is None else _RaiseOnSecondDerivative.apply(gradient, *sources) for gradient in gradients
        )

    def jvp(*_: object) -> NoReturn:
        raise NotImplementedError(
            f"sdm_fast::{name} has no forward-mode derivative: use reverse mode (backward, torch.func.grad, vjp or"
            " jacrev), or the functions of sdm_fast.reference"
        )

    function = _create_function_class(
        name, forward=forward, setup_context=save_inputs, backward=first_order_backward, jvp=jvp, vmap=vmap
    )
    return function.apply


def _vmap_as_batch(op: Callable[..., Any], info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, int]:
    """The ``torch.vmap`` rule of an op that supports batch dimensions: the mapped dimension is moved to the front."""

    def move_dim_to_front(argument: Any, dim: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        return argument.expand(info.batch_size, *argument.shape) if dim is None else argument.movedim(dim, 0)

    return op(*map(move_dim_to_front, arguments, in_dims)), 0


def _vmap_as_loop(op: Callable[..., Any], info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, int]:
    """The fallback ``torch.vmap`` rule: one call for each index of the mapped dimension."""
    if info.batch_size == 0:
        raise ValueError("torch.vmap cannot map this op over an empty dimension")

    def select_slice(index: int, argument: Any, dim: Any) -> Any:
        return argument.select(dim, index) if isinstance(dim, int) else argument

    results = [op(*map(functools.partial(select_slice, index), arguments, in_dims)) for index in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(torch.stack(outputs) for outputs in zip(*results)), 0


def register_op[**Arguments, Result](
    schema: str,
    implementation: Callable[Arguments, Result],
    fake: Callable[..., Result],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Gradients] | None = None,
    supports_batch_dims: bool = False,
) -> Callable[Arguments, Result]:
    """Defines ``torch.ops.sdm_fast.<name>`` for every device.

    Args:
        schema: the op's name and signature, in ``torch.library`` notation. The first argument must be a tensor.
        implementation: computes the result. It is called with autocast disabled.
        fake: returns uninitialized tensors with the shapes of the result, for tracing.
        setup_context: takes ``(ctx, inputs, output)`` and saves what ``backward`` needs.
        backward: takes ``ctx`` and the gradient of each output, and returns the gradient of each argument.
        supports_batch_dims: whether all input and output tensors start with any number of common batch dimensions.
            ``torch.vmap`` then makes one call, and otherwise one call per index.

    Returns:
        A function that calls the op with positional arguments, and bypasses the dispatcher in plain eager mode. It
        supports ``vmap`` and the reverse-mode transforms of ``torch.func``. Forward mode and second derivatives raise
        ``NotImplementedError``.
    """
    name = schema.partition("(")[0]
    untyped_implementation: Callable[..., Result] = implementation  # The dispatcher passes its arguments without types.

    def run_without_autocast(*arguments: Any) -> Result:
        with disable_autocast(arguments[0]):
            return untyped_implementation(*arguments)

    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run_without_autocast, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sdm_fast::{name}", fake, lib=_LIBRARY)
    dispatched = getattr(torch.ops.sdm_fast, name).default

    def call_op(*arguments: Any) -> Result:
        if torch.compiler.is_compiling():
            # The compiler would drop the tangents of a registered op.
            return transformable(*arguments) if _has_tangent(arguments) else dispatched(*arguments)
        if is_transformed(arguments):
            return transformable(*arguments)
        first = arguments[0]
        # Tensor subclasses, meta tensors and tracers rely on the dispatcher.
        if type(first) is not Tensor or first.is_meta or is_traced():
            return dispatched(*arguments)
        if _requires_grad(arguments):
            return differentiable(*arguments)
        return run_without_autocast(*arguments)

    vmap_rule = _vmap_as_batch if supports_batch_dims else _vmap_as_loop
    torch.library.register_vmap(dispatched, functools.partial(vmap_rule, dispatched), lib=_LIBRARY)
    differentiable = transformable = dispatched
    if setup_context is not None and backward is not None:
        first_order_backward = once_differentiable(backward)
        torch.library.register_autograd(dispatched, first_order_backward, setup_context=setup_context, lib=_LIBRARY)
        differentiable = _create_autograd_function(name, run_without_autocast, setup_context, first_order_backward)
        transformable = _create_transformable_function(
            name, dispatched, setup_context, backward, functools.partial(vmap_rule, call_op)
        )

    return cast(Callable[Arguments, Result], call_op)

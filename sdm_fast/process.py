"""Process-wide settings. The commands apply them; library code never does so implicitly."""

import logging
import os
import warnings


def configure_pillow() -> None:
    """Raise Pillow's pixel limit to 250 megapixels, because recent phones exceed its default.

    This also silences the decoders' warnings, since unreadable files are reported separately.

    Example:
        >>> configure_pillow()
    """
    from PIL import Image

    from sdm_fast.data.decoding import MAX_PIXELS

    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.filterwarnings("ignore", module=r"PIL\.")
    for decoder in ("tifffile", "imagecodecs"):
        logging.getLogger(decoder).setLevel(logging.CRITICAL)


def configure_threads() -> None:
    """Match the thread pools of torch and BLAS to a container's CPU quota, and to each torchrun rank's CPUs.

    ``OMP_NUM_THREADS`` overrides this, except for the value 1 under torchrun, which sets that by default.
    """
    import threadpoolctl
    import torch

    from sdm_fast.utils.parallel import get_cpu_count, get_local_world_size

    requested_count = os.environ.get("OMP_NUM_THREADS")
    if requested_count == "1" and get_local_world_size() > 1:
        physical_core_count = torch.cpu.get_capabilities().get("num_physical_cores") or os.cpu_count() or 1
        max_thread_count = max(1, physical_core_count // get_local_world_size())
    elif requested_count:
        return
    else:
        max_thread_count = torch.get_num_threads()
    thread_count = min(max_thread_count, get_cpu_count())
    if thread_count != torch.get_num_threads():
        torch.set_num_threads(thread_count)
        threadpoolctl.threadpool_limits(thread_count, user_api="blas")


def tune_for_speed() -> None:
    """Speed up networks in this process, at the cost of not returning freed memory to the operating system.

    Call it once before training from Python, to match the speed of ``sdm-fast train``. It also sets the number of
    threads from a container's CPU quota, and divides the cores among the processes of torchrun.

    Example:
        >>> tune_for_speed()
    """
    import torch

    from sdm_fast.ops import native

    if native.IS_BUILT:
        # By default glibc unmaps each large tensor when it is freed, which causes page faults in the next step.
        native.module.set_malloc_thresholds()
    torch.backends.cudnn.benchmark = True
    configure_threads()


def silence_onnx_exporter() -> None:
    """Suppress the ONNX exporter's messages about its internals and optional packages, which are not actionable."""
    import torch.onnx  # noqa: F401 (importing torch configures its loggers)

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

"""The threads that compute features and refit the model while the user labels."""

import logging
import threading

from sdm_fast.errors import InputError
from sdm_fast.review.workspace import Workspace

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.25  # Polling also notices the edits of another process.
_RETRY_INTERVAL_SECONDS = 5.0


def _log_error(activity: str, error: Exception) -> None:
    logger.error("%s failed: %s", activity, error, exc_info=not isinstance(error, InputError | OSError))


class BackgroundWorker:
    """Starts one thread that loads the features of ``workspace``, and one that keeps its model current.

    Attributes:
        loading_error: what stopped the loader, or None.
        fitting_error: why the latest fit failed, or None.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.loading_error: Exception | None = None
        self.fitting_error: Exception | None = None
        self._workspace = workspace
        self._stop_event = threading.Event()
        self._loader = threading.Thread(target=self._load_features, name="review-loader", daemon=True)
        self._fitter = threading.Thread(target=self._update_model_repeatedly, name="review-fitter", daemon=True)
        self._loader.start()
        self._fitter.start()

    def _load_features(self) -> None:
        try:
            learner = self._workspace.create_learner(is_progressive=True)
            for _ in learner.load_features():
                if self._stop_event.is_set():
                    return
            learner.update_bursts()
        except Exception as error:
            self.loading_error = error
            if self._workspace.get_feature_set():  # Otherwise the session is unusable, and its owner raises the error.
                _log_error("computing features", error)

    def _update_model_repeatedly(self) -> None:
        while not self._stop_event.wait(_RETRY_INTERVAL_SECONDS if self.fitting_error else _POLL_INTERVAL_SECONDS):
            try:
                if learner := self._workspace.learner:
                    learner.update_model()
                self.fitting_error = None
            except Exception as error:
                if str(error) != str(self.fitting_error):
                    _log_error("fitting the model", error)
                self.fitting_error = error

    def wait_for_features(self) -> None:
        """Block until the loader has ended, and raise its error."""
        self._loader.join()
        if self.loading_error:
            raise self.loading_error

    def stop_threads(self, timeout: float | None = None) -> bool:
        """Ask both threads to stop after their current step, and return whether each did within ``timeout`` seconds."""
        self._stop_event.set()
        for thread in (self._loader, self._fitter):
            thread.join(timeout)
        return not (self._loader.is_alive() or self._fitter.is_alive())

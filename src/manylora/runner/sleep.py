"""Gives a rank's device memory up, so that a trainer can use it, and takes it back.

The *pool* is the paged memory for the KV cache and adapters. Its content is lost in a sleep, and
the scheduler has emptied it before. The pool and the weights come back at other addresses, so each
CUDA graph is captured again when a step first needs it. The kernels stay compiled.

A sleep of *level* 0 only stops the steps. Level 1 also gives up the pool, and moves the weights to
host memory. Level 2 drops the weights instead, so waking reads the checkpoint again.
"""

import gc

import torch

from manylora.checkpoint.identity import CheckpointIdentity
from manylora.runner.runner import Runner
from manylora.runner.thread_stacks import ThreadStacks
from manylora.spec.errors import ModelError
from manylora.spec.messages import Sleep, SleepState, Wake


class Sleeper:
    """All ranks make the same calls, and they wake all or none."""

    def __init__(self, runner: Runner, checkpoint: CheckpointIdentity | None) -> None:
        """With a `checkpoint`, waking refuses weight files that have changed since the start."""
        self._runner = runner
        self._checkpoint = checkpoint
        self._config = runner.ops.config
        self._stacks = ThreadStacks() if runner.on_gpu else None
        self._is_stopped = False
        self._pool_pages = 0  # the pool's size while it is given up, and otherwise 0
        self._weights_level = 0  # the level at which the weights are given up, and otherwise 0

    @property
    def is_asleep(self) -> bool:
        return self._is_stopped

    def apply(self, command: Sleep | Wake) -> SleepState:
        if isinstance(command, Sleep):
            self._is_stopped = True
            if command.level > 0:
                self._sleep(command.level)
            return SleepState(is_asleep=True)
        refusal = self._wake(command)
        self._is_stopped = bool(self._pool_pages or self._weights_level)
        return SleepState(self._is_stopped, refusal)

    def _sleep(self, level: int) -> None:
        runner = self._runner
        if runner.on_gpu:
            torch.cuda.synchronize(self._config.device)
        runner.drop_graphs_and_features()
        if not self._pool_pages:
            self._pool_pages = len(runner.ops.pool.pages)
            runner.ops.pool.detach()
        if level > self._weights_level:
            self._weights_level = level
            self._give_up_weights()
        self._return_memory_and_stacks()

    def _wake(self, command: Wake) -> str | None:
        """Take back the weights, the pool or both, as the command asks.

        Return the reason if any rank cannot. This rank then holds no more memory than before.
        """
        runner = self._runner
        wakes_weights = command.weights and self._weights_level > 0
        wakes_pool = command.pool and self._pool_pages > 0
        pool = runner.ops.pool.pages
        refusal = None
        try:
            if self._stacks is not None and (wakes_weights or wakes_pool):
                self._stacks.restore()
            if wakes_weights:
                self._take_back_weights()
                self._return_memory()  # what reading them has needed besides
            if wakes_pool:
                pool = self._new_pool(self._pool_pages)
        except torch.OutOfMemoryError as error:
            refusal = f"the device's memory is in use. Free it, and wake again. {error}"
        except (ModelError, OSError) as error:
            refusal = f"the checkpoint cannot be read again: {error}"
        if runner.group is not None and not runner.group.all_reduce_min(int(refusal is None)):
            refusal = refusal or "another rank lacks memory, or cannot read the checkpoint."

        runner.ops.pool.attach(pool)  # also because reading a model may attach a pool of its own
        if refusal is not None:
            del pool
            if wakes_pool:
                runner.ops.pool.detach()
            if wakes_weights:
                self._give_up_weights()
            self._return_memory_and_stacks()
            return refusal
        if wakes_weights:
            self._weights_level = 0
        if wakes_pool:
            self._pool_pages = 0
        return None

    def _give_up_weights(self) -> None:
        if self._weights_level == 1:
            self._runner.model.weights.release()
        else:
            self._runner.drop_model()

    def _take_back_weights(self) -> None:
        if self._weights_level == 1:
            self._runner.model.weights.restore()
            return
        # With other weights, the same requests and adapters would silently get other answers.
        self._check_files()
        self._runner.read_model_again()
        self._check_files()  # a file may have been overwritten while it was read

    def _check_files(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.check()

    def _new_pool(self, pages: int) -> torch.Tensor:
        shape = (pages, self._config.layout.page_bytes)
        return torch.empty(shape, dtype=torch.uint8, device=self._config.device)

    def _return_memory_and_stacks(self) -> None:
        """Also shrink CUDA's per-thread stacks. No kernel may run until they are restored."""
        self._return_memory()
        if self._stacks is not None:
            self._stacks.shrink()

    def _return_memory(self) -> None:
        """Hand what is no longer used back to the driver, so that other processes can have it."""
        # The engine has frozen the objects from its start, and some layers refer to each other.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        if self._runner.on_gpu:
            # cuBLAS keeps a workspace for each stream, which would hold its whole segment back.
            torch._C._cuda_clearCublasWorkspaces()  # type: ignore[attr-defined]
            torch.cuda.empty_cache()

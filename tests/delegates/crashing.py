"""A delegate whose compiler crashes on a sigmoid. A child process imports it from here."""

import os
import signal

import numpy as np

from castiron.delegates import Delegate


class Crashing(Delegate):
    name = "crashing"

    def refusal(self, layer):
        return None if layer.operators in (["sigmoid"], ["tanh"]) else "no"

    def compile(self, region):
        if region.operators == ["sigmoid"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return b""

    @staticmethod
    def load(payload, threads):
        return lambda inputs: [np.tanh(inputs[0])]

"""A delegate that crashes on a sigmoid and hangs on a sine. A child imports it from here."""

import os
import signal
import threading

import numpy as np

from castiron.delegates import Delegate


class Crashing(Delegate):
    name = "crashing"

    def refusal(self, layer):
        return None if layer.operators in (["sigmoid"], ["sin"], ["tanh"]) else "no"

    def compile(self, region):
        if region.operators == ["sigmoid"]:
            os.kill(os.getpid(), signal.SIGKILL)
        if region.operators == ["sin"]:
            signal.setitimer(signal.ITIMER_REAL, 0.01 * bool(signal.alarm(0)))  # the limit, sooner
            threading.Event().wait(60)
        threading.Thread(target=threading.Event().wait).start()  # it must not keep the child alive
        return b""

    @staticmethod
    def load(payload, threads):
        return lambda inputs: [np.tanh(inputs[0])]

"""Audio files, as recorders and converters write them."""

import io

import av
import numpy as np


def encoded(samples, rate, container="wav", codec="pcm_s16le"):
    """The file's bytes. `samples` are mono, or have a row for each channel."""
    samples, file = np.atleast_2d(samples).astype(np.float32), io.BytesIO()
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()

"""Decode a video's frames, with the times at which a player shows them."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import av
import numpy as np
from av.container import InputContainer

from trainer.io.limits import MAX_VIDEO_FRAME_PIXELS
from trainer.io.pictures import UnusableError

Frame = TypeVar("Frame")

# FFmpeg goes by content, not by name, and would follow a playlist to other files and hosts.
_ONLY_THIS_FILE = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,ogg,asf,mxf,dv,ivf,yuv4mpegpipe",
}
# The extra eighth leaves room for the padding that decoders add.
_DECODER_LIMIT = {"max_pixels": str(MAX_VIDEO_FRAME_PIXELS * 9 // 8)}
# FFmpeg would take one tile of such a picture for a video.
_PICTURE_BRANDS = ("heic", "heix", "mif1", "msf1", "avif")
# FFmpeg's own decoders do not see a WebM's alpha.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Files of these formats can be joined end to end, and have no index.
_JOINABLE = ("mpeg", "mpegts", "ogg")
# A longer gap, in seconds, counts as a jump of the clock, as it does for the ffmpeg command.
_LONGEST_GAP = 10
_USUAL_RATE = 25


class Timed(NamedTuple, Generic[Frame]):
    """A frame with its time and duration in seconds. Only a last frame's duration is used."""

    time: Fraction
    duration: Fraction
    frame: Frame


@contextmanager
def opened_video(path: Path) -> Iterator["Video"]:
    try:
        # An absolute path cannot begin with the name of a protocol.
        container = av.open(str(path.absolute()), container_options=_ONLY_THIS_FILE)
    except ValueError:
        raise ValueError("it is cut short, or in no format that we read") from None
    with container:
        yield Video(path, container)


class Video:
    """A file's main video stream, which can be read once."""

    def __init__(self, path: Path, container: InputContainer) -> None:
        if container.metadata.get("major_brand") in _PICTURE_BRANDS:
            raise UnusableError(path, "unsupported", "it is a HEIF picture; convert it to JPEG")
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise ValueError("it has no video that FFmpeg can decode")
        self._decoder = stream.codec_context
        if self._decoder.width * self._decoder.height > MAX_VIDEO_FRAME_PIXELS:
            why = f"its frames have more than {MAX_VIDEO_FRAME_PIXELS:,} pixels, which is the limit"
            raise UnusableError(path, "oversized", why)
        self._path, self._container, self._stream = path, container, stream
        self.pixel_aspect = _fraction(stream.sample_aspect_ratio, 1)
        self._tick = _fraction(stream.time_base, 1)
        self._period = 1 / _fraction(stream.guessed_rate, _USUAL_RATE)
        self._may_jump = container.format.name in _JOINABLE

        tags = {key.lower(): value for key, value in stream.metadata.items()}
        if tags.get("alpha_mode") == "1" and (name := _ALPHA_DECODERS.get(self._decoder.name)):
            decoder = av.CodecContext.create(name, "r")
            assert isinstance(decoder, av.VideoCodecContext)
            self._decoder = decoder
        self._decoder.thread_count = 1  # Callers read several files at once.
        self._decoder.options = dict(_DECODER_LIMIT)

    @cached_property
    def display_matrix(self) -> tuple[int, int, int, int]:
        """Return (a, b, c, d), by which a stored point (x, y) is shown at (ax + cy, bx + dy)."""
        # Some files have it on their very first frame alone.
        with opened_video(self._path) as again:
            first = next(again._container.decode(again._stream), None)
            matrix = first and first.side_data.get("DISPLAYMATRIX")
            if not matrix:
                return 1, 0, 0, 1
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        return a, b, c, d

    def length_if_under(self, seconds: Fraction) -> Fraction | None:
        """Return the video's length if it is known to be less than `seconds`."""
        length = Fraction(self._container.duration or 0, av.time_base)
        if self._may_jump and length < seconds:  # The container knows only its clock's two ends.
            with opened_video(self._path) as again:
                last = max((packet.pts or 0 for packet in again._steady_packets()), default=0)
            length = (last - (self._stream.start_time or 0)) * self._tick + self._period
        return length if 0 < length < seconds else None

    def frames(self, start: Fraction) -> Iterator[Timed[av.VideoFrame]]:
        """Yield the frames from `start` on, possibly after some earlier ones."""
        origin = self._stream.start_time or 0
        if self._may_jump:
            packets = _from_key_frame(self._steady_packets(), origin + start / self._tick)
            return self._decoded(packets)
        # A palette may come with the first packet alone, so a seek would lose it.
        if not start or self._decoder.pix_fmt == "pal8":
            return self._decoded(self._container.demux(self._stream))
        # A seek can land after its target.
        for lead in (0, 2, 20, start + 1):
            try:
                self._container.seek(origin + int((start - lead) / self._tick), stream=self._stream)
            except av.PermissionError:  # How AVI and FLV refuse a time before their first frame.
                self._container.seek(origin, stream=self._stream, backward=False)
            self._decoder.flush_buffers()
            frames = self._decoded(self._container.demux(self._stream))
            first = list(itertools.islice(frames, 1))
            if first and first[0].time <= start:
                break
        return itertools.chain(first, frames)

    def _decoded(self, packets: Iterable[av.Packet]) -> Iterator[Timed[av.VideoFrame]]:
        origin, end = self._stream.start_time or 0, Fraction(0)
        # AVI stores only the times of decoding, which run ahead by the frames that are reordered.
        is_avi = self._container.format.name == "avi"
        for packet in packets:
            for frame in self._decoder.decode(packet):
                stamp = frame.dts if is_avi else frame.pts
                time = end if stamp is None else (stamp - origin) * self._tick
                if is_avi and stamp is not None:
                    time -= self._decoder.reorder_depth * self._period
                duration = self._period if is_avi else frame.duration * self._tick or self._period
                yield Timed(time, duration, frame)
                end = time + duration

    def _steady_packets(self) -> Iterator[av.Packet]:
        """Yield all packets, with their timestamps made continuous where recordings were joined."""
        offset, last = 0, None
        for packet in self._container.demux(self._stream):
            if packet.dts is not None:
                gap = 0 if last is None else packet.dts + offset - last
                if not -self._period <= gap * self._tick <= _LONGEST_GAP:
                    offset += round(self._period / self._tick) - gap
                last = packet.dts = packet.dts + offset
            if packet.pts is not None:
                packet.pts += offset
            yield packet


def _fraction(ratio: av.AVRational, if_unknown: int) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(if_unknown)


def _from_key_frame(packets: Iterator[av.Packet], target: Fraction) -> Iterator[av.Packet]:
    """Drop the packets before the last key frame that is shown by the time `target`."""
    held: list[av.Packet] = []
    for packet in packets:
        if packet.is_keyframe and packet.pts is not None and packet.pts <= target:
            held.clear()
        held.append(packet)
        if packet.dts is not None and packet.dts > target:
            break
    return itertools.chain(held, packets)

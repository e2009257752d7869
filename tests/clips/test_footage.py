"""Videos and pictures, as phones, editors and broken downloads leave them."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tests.clips.support import counting, noise, numbers, write_video
from trainer.io.footage import Framing, Span, UnusableError, read_clip

H264 = ("libx264", "yuv420p")


def framing(frames=1, height=16, width=16, stride=1):
    return Framing(frames=frames, height=height, width=width, frame_stride=stride)


def span(start, end):
    return Span(Fraction(start), Fraction(end))


def assert_near(got, wanted, tolerance):
    assert np.abs(got.astype(int) - wanted).max() <= tolerance


def cause_and_reason(path, *arguments):
    with pytest.raises(UnusableError) as raised:
        read_clip(path, *arguments)
    assert path.name in str(raised.value)
    return f"{raised.value.cause}: {raised.value.why}"


def test_frames_are_counted_whatever_their_times(tmp_path):
    times = np.cumsum([0, 1, 30, 2, 2, 50, 1, 1, 9, 4]).tolist()
    path = write_video(tmp_path / "a.mp4", counting(10), times=times)
    assert numbers(read_clip(path, framing(4, stride=3))) == [0, 3, 6, 9]
    assert numbers(read_clip(path, framing(3), span("0.33", "0.86"))) == [3, 4, 5]
    assert "short: it has 3 frames" in cause_and_reason(path, framing(4), span("0.33", "0.86"))
    assert "has 10 frames, and 6 at a stride of 2 need 11" in cause_and_reason(
        path, framing(6, stride=2)
    )


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_a_span_starts_at_its_own_frame_not_at_a_key_frame(tmp_path, suffix):
    options = {"qp": "1", "g": "12", "bf": "3", "sc_threshold": "0"}
    times = range(500, 900, 4)
    path = write_video(
        tmp_path / f"a{suffix}", counting(100), times=times, codec=H264, options=options
    )
    for first in (0, 5, 11, 12, 55, 97):
        clip = read_clip(path, framing(2, stride=2), span(Fraction(first, 25), 4))
        assert numbers(clip) == [first % 50, first % 50 + 2]
    assert cause_and_reason(path, framing(), span(4, 4.4)).startswith("short: it has 0 frames")


@pytest.mark.parametrize("suffix", [".avi", ".flv"])
def test_a_span_at_the_start_can_be_read_where_seeking_before_it_fails(tmp_path, suffix):
    path = write_video(tmp_path / f"a{suffix}", counting(50), codec=H264, options={"bf": "3"})
    for first in range(4):
        [number] = numbers(read_clip(path, framing(), span(Fraction(first, 25), 1)))
        assert abs(number - first) <= 3


def test_a_clip_that_is_cut_already_is_not_cut_again(tmp_path):
    path = write_video(tmp_path / "a.mp4", counting(100), codec=H264)
    assert cause_and_reason(path, framing(), span(2, 6)).endswith("add --ignore-timestamps")


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_rotation_is_applied_before_the_crop(tmp_path, turns, mirrored):
    stored = noise(16, 40)
    path = write_video(
        tmp_path / "a.mp4",
        [stored],
        prepare=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored),
    )
    shown = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]
    wanted = shown[10:30] if turns % 2 else shown[:, 10:30]
    assert_near(read_clip(path, framing(1, *wanted.shape[:2]))[0], wanted, 0)


@pytest.mark.parametrize("suffix", [".mp4", ".png"])
@pytest.mark.parametrize("size", [(90, 160), (160, 90), (6, 6), (44, 200)])
def test_any_shape_is_scaled_to_cover_and_cropped_at_the_centre(tmp_path, size, suffix):
    rows, columns = np.indices(size) / np.reshape(size, (2, 1, 1))
    ramps = (255 * np.stack([rows, columns, 1 - rows], -1)).astype(np.uint8)
    path = tmp_path / f"a{suffix}"
    write_video(path, [ramps]) if suffix == ".mp4" else Image.fromarray(ramps).save(path)
    height, width = (int(side * max(20 / size[0], 32 / size[1]) + 0.5) for side in size)
    top, left = (height - 20) // 2, (width - 32) // 2
    wanted = np.asarray(Image.fromarray(ramps).resize((width, height)))[top:, left:][:20, :32]
    got = read_clip(path, framing(1, 20, 32))[0]
    assert np.abs(got.astype(int) - wanted).mean() < 1.5


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    stripes = np.repeat([0, 255, 255, 0], 4).astype(np.uint8)[None, :, None] * np.ones(
        (16, 1, 3), np.uint8
    )

    def twice_as_wide(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    clip = read_clip(write_video(tmp_path / "a.mp4", [stripes], prepare=twice_as_wide), framing())
    assert clip[0, :, 1:-1].min() > 240


@pytest.mark.parametrize("pixel_format", ["gray", "yuv420p10le", "yuvj420p", "yuv420p"])
def test_grey_deep_and_full_range_videos_keep_their_levels(tmp_path, pixel_format):
    frames = [np.full((16, 16, 3), level, np.uint8) for level in (20, 128, 235)]
    codec = ("ffv1" if pixel_format == "gray" else "libx264", pixel_format)
    path = write_video(tmp_path / "a.mkv", frames, codec=codec, options={"qp": "0"})
    assert_near(read_clip(path, framing(3, 8, 8)), np.stack(frames)[:, :8, :8], 2)


def test_a_transparent_video_lies_on_white(tmp_path):
    path = write_video(tmp_path / "a.mov", [np.full((16, 16, 4), (200, 0, 0, 128), np.uint8)])
    assert_near(read_clip(path, framing()), [227, 127, 127], 1)


def transparent_palette():
    picture = Image.new("P", (16, 16))
    picture.info["transparency"] = 0
    return picture


@pytest.mark.parametrize(
    ("name", "picture", "colour"),
    [
        ("grey.png", Image.new("L", (16, 16), 90), 90),
        ("deep.png", Image.new("I;16", (16, 16), 90 * 257), 90),
        ("deep.tif", Image.new("I;16B", (16, 16), 90 * 257), 90),
        ("alpha.webp", Image.new("RGBA", (16, 16), (9, 9, 9, 0)), 255),
        ("grey-alpha.png", Image.new("LA", (16, 16), (0, 128)), 127),
        ("palette.png", transparent_palette(), 255),
        ("print.JPG", Image.new("CMYK", (16, 16), (0, 255, 255, 0)), [255, 0, 0]),
    ],
)
def test_pictures_of_every_mode(tmp_path, name, picture, colour):
    picture.save(tmp_path / name)
    clip = read_clip(tmp_path / name, framing(frames=9))
    assert clip.shape == (1, 16, 16, 3)
    assert_near(clip, colour, 1)


def test_a_pictures_exif_rotation_is_applied(tmp_path):
    stored, exif = noise(16, 24), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    assert_near(read_clip(tmp_path / "a.png", framing(1, 24, 16))[0], np.rot90(stored, -1), 0)


def test_damaged_files_are_told_from_missing_ones(tmp_path):
    frames = list(noise(5, 64, 64))
    whole = write_video(tmp_path / "whole.mp4", frames, codec=H264).read_bytes()
    Image.fromarray(frames[0]).save(tmp_path / "whole.png")
    Image.new("F", (8, 8)).save(tmp_path / "float.tif")
    middle = len(whole) // 2
    contents = {
        "empty.mp4": b"",
        "cut.mp4": whole[:middle],
        "hole.mp4": whole[:middle] + b"\xff" * 200 + whole[middle + 200 :],
        "page.mp4": b"<html>Not found</html>",
        "cut.png": (tmp_path / "whole.png").read_bytes()[:2000],
        "phone.heic": bytes(100),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    for name in [*contents, "float.tif"]:
        assert cause_and_reason(tmp_path / name, framing(5)).startswith("damaged")
    assert cause_and_reason(tmp_path / "absent.mp4", framing()).startswith("missing")


def test_only_the_named_file_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    here = tmp_path.relative_to(tmp_path)
    write_video(tmp_path / "other.mp4", counting(9)[5:])
    write_video(tmp_path / "concat:other.mp4", counting(2))
    assert numbers(read_clip(here / "concat:other.mp4", framing())) == [0]
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert cause_and_reason(here / "list.mp4", framing()).startswith("damaged")


def test_memory_does_not_grow_with_the_frames_passed_over(tmp_path):
    path = write_video(tmp_path / "a.mp4", counting(300, 64, 64), options={"preset": "ultrafast"})
    peaks = []
    for stride in (1, 1, 299):
        tracemalloc.start()
        read_clip(path, framing(2, 64, 64, stride))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 64 * 64 * 3

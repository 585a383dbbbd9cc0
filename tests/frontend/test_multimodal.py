"""From a chat with images to tokens, positions and pixels, without an engine."""

import asyncio
import json
import random
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from shutil import copytree

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from manylora.frontend.multimodal import media
from manylora.frontend.multimodal.pictures import Picture
from manylora.frontend.query import Chat, Query
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.prompts import Prompts
from manylora.frontend.text.tokenizer import load_tokenizer
from manylora.models.registry import read_model
from manylora.spec.errors import ManyloraError, ModelError, RequestError
from manylora.spec.options import Quotas, TextOptions
from manylora.spec.sampling import Sampling
from tests.support.deadlines import TIMEOUT, run_async
from tests.support.text import save_tokenizer
from tests.support.vision import (
    FAMILIES,
    IMAGE,
    REFERENCE_HAS_VIDEOS,
    Oracle,
    Processor,
    ask,
    by_url,
    data_url,
    picture,
    saved,
)

CAT, tokenizer_of = picture(30, 20), cache(load_tokenizer)


def prepare(base, chat, quotas=None, hosts=(), context=512, **query):
    """The tokens, the images and the positions."""

    async def run():
        tokenizer_info = TokenizerInfo(tokenizer_of(base), 320)
        ids, shown = await prompts.encode(Query(Chat(chat), Sampling(), **query), tokenizer_info)
        assert query or (await prompts.tokenize(Chat(chat), tokenizer_info, None, False)).ids == ids
        positions = np.frombuffer(prompts.media.positions(shown, len(ids)), np.int32)
        return ids, await prompts.media.decode(shown), positions.reshape(3, -1).tolist()

    limits, options = Quotas(**quotas or {}), TextOptions(image_hosts=hosts)
    with closing(Prompts(context, limits, options, read_model(base).vision)) as prompts:
        return run_async(run())


@pytest.fixture
def base(vision_base):
    return vision_base("qwen2_5_vl")


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl"])
def test_tokens_and_pixels_equal_the_processors_at_any_size(vision_base, family):
    base, draw = vision_base(family), random.Random(0).randint
    processor, vision = Processor(base), read_model(base).vision
    sizes = [(1, 1), (3, 150), (24, 24), (49, 23), (20, 36), (400, 2)]
    for size in sizes + [(draw(1, 120), draw(1, 120)) for _ in range(40)]:
        ids, images, _ = prepare(base, chat := ask("see", picture(*size)))
        wanted = processor(chat)
        assert ids == wanted["input_ids"][0].tolist(), size
        pixels = torch.tensor([[*image.pixels] for image in images]).view(
            -1, *images[0].shape[1:], 3
        )
        pixels = (pixels - torch.tensor(vision.mean)) / torch.tensor(vision.deviation)
        if family == "idefics3":
            pixels = pixels.permute(0, 3, 1, 2)[None]
        else:
            blocks = pixels[0].unflatten(1, (-1, 2, 4)).unflatten(0, (-1, 2, 4))
            pixels = blocks.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, 16).repeat(1, 1, 2, 1)
        torch.testing.assert_close(pixels.flatten(), wanted["pixel_values"].flatten())
        for image in images:
            assert ids[image.start : image.start + image.tokens] == [IMAGE] * image.tokens


@pytest.mark.parametrize("family", [*FAMILIES[:2], "qwen3_vl"])
@pytest.mark.parametrize("fps", [2, 0.3, 24])
@pytest.mark.skipif(not REFERENCE_HAS_VIDEOS, reason="this transformers places videos otherwise")
def test_positions_equal_transformers_for_text_images_and_videos(vision_base, family, fps):
    long = {"type": "video", "video": [picture(40, 18, i) for i in range(7)], "fps": fps}
    chat = ask("a", CAT, picture(9, 70), "and", long, "then", CAT, [CAT, CAT], "end")
    ids, images, positions = prepare(base := vision_base(family), chat)
    inputs = Processor(base)(chat)
    assert ids == inputs["input_ids"][0].tolist()
    assert positions == Oracle(base).inner.get_rope_index(**inputs)[0][:, 0].tolist()
    assert [image.shape[0] for image in images] == [1, 1, 2, 2, 2, 2, 1, 2]
    assert images[0].digest == images[6].digest
    assert len({image.digest for image in images}) == 7


def test_a_template_that_takes_only_parts_gets_plain_text_as_one(base):
    assert prepare(base, [{"role": "user", "content": "in the"}]) == prepare(base, ask("in the"))


def decoded(source):
    found = Picture(source, "it", Quotas())
    image = found.decode()
    assert image.size == (found.width, found.height)
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    upright = picture(3, 2).resize((96, 64), Image.NEAREST)
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(upright.transpose(Image.ROTATE_90), kind, exif=exif, quality=98)
    assert np.abs(decoded(file) - upright).mean() < 6


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_pillows(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(CAT, exif=exif)
    assert np.array_equal(decoded(file), ImageOps.exif_transpose(Image.open(BytesIO(file))))


def test_a_photo_is_turned_whatever_its_other_tags_hold():
    tags = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")  # a resolution should be a fraction
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
    assert decoded(saved(CAT, "JPEG", exif=exif)).shape == (30, 20, 3)


def test_threads_may_share_an_image_that_pillow_has_not_read_yet():
    large = picture(1500, 1000)
    with Image.open(BytesIO(saved(large))) as unread, ThreadPoolExecutor(4) as threads:
        for found in threads.map(decoded, [unread] * 4, timeout=TIMEOUT):
            assert np.array_equal(found, large)


def test_cmyk_alpha_palettes_grey_and_16_bits_give_their_colours():
    palette = Image.new("P", (4, 4), 1)
    palette.putpalette([0, 0, 0, 10, 200, 30])
    for file, colour in [
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 255, 128))), (127, 127, 255)),
        (saved(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
        (saved(palette, "GIF"), (10, 200, 30)),
        (saved(palette, transparency=1), (255, 255, 255)),
        (saved(Image.new("I;16", (4, 4), 0x4000)), (64, 64, 64)),
        (Image.new("I", (4, 4), 200), (200, 200, 200)),
        (saved(Image.new("1", (4, 4), 1), "BMP"), (255, 255, 255)),
    ]:
        assert np.abs(decoded(file) - colour).max() <= 1, colour


def test_every_form_of_a_source_gives_the_same_image(base):
    url = data_url(saved(CAT))
    forms = saved(CAT), by_url(url), by_url(url.rstrip("=")), {"type": "image", "url": url}
    for form in (*forms, {"type": "image_url", "image_url": url}):
        assert prepare(base, ask(form)) == prepare(base, ask(CAT))


def claiming(width, height):
    """A small file whose header names this size."""
    file = saved(CAT)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("parts", "quotas", "message"),
    [
        ([CAT, "<image>"], {}, "must hold none"),
        (["<video>", CAT], {}, "must hold none"),
        ([b"GIF"], {}, r"content\[0\] is not a file of"),
        ([saved(CAT, "TIFF")], {}, "JPEG, PNG"),
        (["a", saved(CAT)[:200]], {}, r"content\[1\] cannot be read"),
        ([claiming(9000, 9000)], {}, "9000 x 9000 pixels"),
        ([claiming(10**6, 10**6)], {}, "too many pixels"),
        ([by_url("data:image/png,abc")], {}, "does not start like"),
        ([by_url("data:image/png;base64,é")], {}, "not valid base64"),
        ([by_url(7)], {}, "not int"),
        ([{"type": "image_url"}], {}, "is not like"),
        ([[]], {}, "list its frames"),
        ([{"type": "video_url", "video_url": {"url": "a"}}], {}, "list its frames"),
        ([{"type": "video", "video": [CAT], "fps": 0}], {}, "fps"),
        ([[CAT, b""]], {}, "frame 1 of"),
        ([CAT, CAT], {"max_images": 1}, "--max-images"),
        ([[CAT], [CAT, CAT]], {"max_frames": 2}, "--max-frames"),
        ([saved(CAT)], {"max_image_size": 99}, "--max-image-size"),
        ([CAT, CAT], {"max_prompt_pixels": 1000}, "--max-prompt-pixels"),
        ([claiming(900, 900)] * 20, {}, "maximum context length"),  # and none is decoded
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(base, parts, quotas, message):
    with pytest.raises(RequestError, match=message):
        prepare(base, ask(*parts), quotas)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_picture_or_frame_may_be_a_mere_line(vision_base, family):
    line = picture(402, 2)
    for part in [line, [CAT, line]][: 1 if family == "idefics3" else 2]:
        with pytest.raises(RequestError, match=r"content\[0\] has 402 x 2 .* 200 times"):
            prepare(vision_base(family), ask(part))


def test_a_model_refuses_what_it_cannot_see(vision_base, tmp_path):
    with pytest.raises(RequestError, match="takes no videos"):
        prepare(vision_base("idefics3"), ask([CAT, CAT]))
    tokenizer_info = TokenizerInfo(load_tokenizer(save_tokenizer(tmp_path)), 300)
    with pytest.raises(RequestError, match=r"messages\[0\].content\[0\]: .* takes no images"):
        run_async(Prompts(64).encode(Query(Chat(ask(CAT)), Sampling()), tokenizer_info))


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl"])
def test_sizes_are_not_guessed_for_a_model_saved_without_its_processor(
    vision_base, family, tmp_path
):
    base = copytree(vision_base(family), tmp_path / "merged")
    (base / "preprocessor_config.json").unlink()
    assert prepare(base, ask("in the"))[0]
    with pytest.raises(RequestError, match=r"has no preprocessor_config\.json"):
        prepare(base, ask(CAT))


def with_videos(base, folder, **fields):
    path = copytree(base, folder / "changed") / "video_preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return path.parent


@pytest.mark.parametrize(("count", "side"), [(2, 40), (8, 24), (40, 16)])
def test_frames_share_a_videos_tokens_if_the_processor_says_so(base, tmp_path, count, side):
    base = with_videos(base, tmp_path, cap_pixels_per_frame=True, max_video_tokens=45)
    _, images, _ = prepare(base, ask([picture(80, 80)] * count))
    assert images[0].shape == (2, side, side)


@pytest.mark.parametrize(
    "fields", [{"do_resize": False}, {"merge_size": 3}, {"image_mean": [0.5, 0.5, 0.5]}], ids=min
)
def test_a_video_processor_that_cannot_be_followed_is_refused(base, tmp_path, fields):
    with pytest.raises(ModelError, match=f"{min(fields)} for videos"):
        read_model(with_videos(base, tmp_path, **fields))


def test_a_template_that_drops_an_image_is_named_as_the_cause(base, tmp_path):
    base = copytree(base, tmp_path / "changed")
    (base / "chat_template.jinja").write_text("{{ messages[-1].role }}")
    with pytest.raises(RequestError, match=r"has 0\. .* only in a user's message"):
        prepare(base, ask(CAT))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_an_image_whole_or_drops_it(vision_base, family, side):
    base, chat = vision_base(family), ask("a", CAT, "b", picture(30, 20, 1), "c")
    whole, everything, _ = prepare(base, chat)
    counts = set()
    for keep in range(3, len(whole) + 3, 3):
        ids, images, _ = prepare(base, chat, truncate=keep, truncate_side=side)
        assert len(ids) <= keep
        assert ids == (whole[-len(ids) :] if side == "left" else whole[: len(ids)])
        places = [image.start + i for image in images for i in range(image.tokens)]
        assert places == [i for i, token in enumerate(ids) if token == IMAGE]
        counts.add(len(images))
    assert counts == {0, len(everything) // 2, len(everything)}


def test_new_images_wait_while_too_many_pixels_are_held():
    async def run(holder):
        release = await holder.hold(media.MAX_HELD + 1, waits=True)
        waiting = asyncio.create_task(holder.hold(1, waits=True))
        (await holder.hold(1, waits=False))()
        await asyncio.sleep(0)
        assert not waiting.done()
        release()
        await waiting

    run_async(run(media.Media(None, Quotas(), ())))


class Mock(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.clients.append(self.client_address)
        route, _, target = self.path[1:].partition("/")
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(route, 200))
        self.send_header("Location", target or self.path)
        self.send_header("Content-Length", str(len(saved(CAT))))
        self.end_headers()
        if route == "stalls":
            self.server.over.wait(TIMEOUT)
        else:
            self.wfile.write(saved(CAT))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def mocks():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Mock) for _ in range(2)]
    for server in servers:
        server.asked, server.clients, server.over = [], [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for server in servers:
        server.over.set()
        server.shutdown()
        server.server_close()


def test_only_allowed_hosts_are_asked_even_through_redirects(base, mocks, tmp_path):
    good, other = mocks
    (file := tmp_path / "cat.png").write_bytes(saved(CAT))
    for path in ("cat", "to//cat"):
        chat = ask(by_url(f"http://{good.host}/{path}"))
        assert prepare(base, chat, hosts=(good.host,)) == prepare(base, ask(CAT))
    for url, hosts, message in [
        (f"http://{other.host}/cat", (), "not an allowed host"),
        (f"http://{other.host}/cat", (good.host, "127.0.0.1"), "not an allowed host"),
        (f"http://{good.host}@{other.host}/cat", (good.host,), "not an allowed host"),
        (f"http://{good.host}/to/http://{other.host}/cat", (good.host,), "not an allowed host"),
        (f"http://{good.host}/to/{file.as_uri()}", (good.host,), "files are never read"),
        (file.as_uri(), (good.host,), "files are never read"),
        (str(file), (good.host,), "files are never read"),
    ]:
        with pytest.raises(RequestError, match=message):
            prepare(base, ask(by_url(url)), hosts=hosts)
    assert not other.asked


def test_a_signed_url_is_sent_as_it_was_written(base, mocks):
    signed, mock = "/a%3Ab%2Fc%7E.png?key=A%2F1%3A2&signature=x%2By%3D", mocks[0]
    for path, sent in (signed, signed), (f"/to/{signed}", signed), ("/é 1#top", "/%C3%A9%201"):
        prepare(base, ask(by_url(f"http://{mock.host}{path}")), hosts=(mock.host,))
        assert mock.asked[-1] == sent


def test_a_videos_frames_come_over_one_connection(base, mocks):
    mock = mocks[0]
    prepare(base, ask([f"http://{mock.host}/{i}" for i in range(4)]), hosts=(mock.host,))
    assert len(set(mock.clients[-4:])) == 1


@pytest.mark.parametrize(
    ("path", "quotas", "message"),
    [
        ("loop", {}, "more than 3 redirects"),
        ("missing", {}, "status 404"),
        ("stalls", {"max_fetch_seconds": 0.1}, "within 0.1 seconds"),
        ("cat", {"max_image_size": 99}, "fetched: it has more than 99 bytes"),
        ("cat", {"max_fetch_size": len(saved(CAT)) + 1}, "--max-fetch-size"),
    ],
)
def test_fetching_has_limits(base, mocks, path, quotas, message):
    part = by_url(f"http://{mocks[0].host}/{path}")
    with pytest.raises(RequestError, match=message):
        prepare(base, ask(part, part), quotas, (mocks[0].host,))


@pytest.mark.parametrize("host", ["*", "", "https://cdn.example.com", "example.com/images"])
def test_an_allowed_host_is_a_name(host):
    with pytest.raises(ManyloraError, match="--image-host"):
        TextOptions(image_hosts=(host,))

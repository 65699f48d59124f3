"""How each API names images, where they may come from, and what is refused."""

import base64
import contextlib

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from baton.api.input.multimodal.fetch import is_allowed
from baton.api.model import ServedModel
from tests.api.scripted import ScriptedBackend, app_of, card_of, serving
from tests.support.vision import IMAGE_TOKEN, asking, data_url, picture, saved, video

ONE, TWO = saved(picture(40, 30, 1)), saved(picture(40, 30, 2))
CLIP = video([picture(32, 32, seed) for seed in range(4)])


@pytest.fixture(scope="module")
def model(vision_model):
    return ServedModel(card_of(vision_model("llava"), context_tokens=400, vocab_size=320))


@pytest.fixture
def backend(model):
    return ScriptedBackend(model)


@pytest.fixture
def app(backend):
    return app_of(backend)


@pytest.fixture
async def post(app):
    async with serving(app) as url, aiohttp.ClientSession(url) as http:

        async def post(path, **body):
            async with http.post(path, json=body) as reply:
                return reply.status, await reply.json()

        yield post


@contextlib.asynccontextmanager
async def file_server(routes):
    """Yield its host and port, and the paths that were asked for."""
    asked = []

    async def handle(request):
        asked.append(request.path)
        if isinstance(found := routes.get(request.path), str):
            raise web.HTTPFound(found)
        return web.Response(body=found, status=200 if found else 404)

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"127.0.0.1:{runner.addresses[0][1]}", asked
    finally:
        await runner.cleanup()


def contents(job):
    return [each.content for each in job.media]


async def test_every_api_makes_the_same_job(post, backend, model):
    url, bare = data_url(ONE), base64.encodebytes(ONE).decode()
    source = {"type": "base64", "media_type": "image/png", "data": bare}
    text = "<|im_start|>user\n<image>Hi<|im_end|>\n<|im_start|>assistant\n"
    bodies = [
        (
            "/v1/chat/completions",
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [
                            {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
                            {"type": "text", "text": "Hi"},
                        ],
                    }
                ]
            },
        ),
        (
            "/v1/messages",
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "Hi"}]}
                ]
            },
        ),
        (
            "/v1/responses",
            {
                "input": [
                    {
                        "role": "user",
                        "content": [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Hi"}],
                    }
                ]
            },
        ),
        ("/generate", {"text": text, "image_data": bare}),
        ("/generate", {"input_ids": model.encode_text(text), "image_data": [{"url": url}]}),
    ]
    for path, body in bodies:
        assert (await post(path, **body))[0] == 200
    first = backend.jobs[0]
    assert (await post("/generate", input_ids=first.prompt, image_data=url))[0] == 200
    assert [(job.prompt, job.media) for job in backend.jobs] == [(first.prompt, first.media)] * 6
    (view,) = first.media[0].views
    assert [at for at, token in enumerate(first.prompt) if token == IMAGE_TOKEN] == [
        *range(view.start, view.start + 64)
    ]
    assert (await post("/tokenize", **bodies[0][1]))[1]["tokens"] == first.prompt


async def test_each_prompt_of_a_batch_gets_its_images_and_a_video_takes_its_place(post, backend):
    one, two, clip = data_url(ONE), data_url(TWO), data_url(CLIP, "video/mp4")
    await post("/generate", text=["<image>a<image>", "b", "<image>"], image_data=[[one, two], None, two])
    await post("/generate", text="<video> and <image>", image_data=one, video_data=clip)
    assert list(map(contents, backend.jobs)) == [[ONE, TWO], [], [TWO], [CLIP, ONE]]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"image_data": data_url(ONE[:-40])}, "attachment 1 (image) is cut off"),
        ({"image_data": data_url(b"<svg/>")}, "none of JPEG"),
        ({"image_data": __file__}, "path is never read"),
        ({"image_data": f"file://{__file__}"}, "path is never read"),
        ({"image_data": "data:image/png,plain"}, "base64"),
        ({"image_data": [data_url(ONE)] * 2}, "but has 2 attachments"),
        ({"image_data": [data_url(ONE)] * 65}, "at most 64"),
        ({"image_data": [data_url(ONE)] * 7, "text": "<image>" * 7}, "maximum context length is 400"),
        ({"image_data": {"precomputed_embeddings": [0.5]}}, "and not embeddings"),
        ({"image_data": data_url(ONE), "session_params": {"id": "a"}}, "session"),
        ({"video_data": data_url(CLIP[:-200])}, "attachment 1 (video)"),
        ({"audio_data": "AAAA"}, "audio_data"),
    ],
)
async def test_a_rejection_names_its_cause(post, backend, body, named):
    status, reply = await post("/generate", **{"text": "<image>"} | body)
    assert status == 400 and named in reply["error"]["message"] and not backend.jobs


async def test_images_for_a_text_model_and_audio_are_rejected_by_name(post, backend, smollm):
    audio = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AAAA"}}]}]
    assert "'input_audio'" in (await post("/v1/chat/completions", messages=audio))[1]["error"]["message"]
    backend.served = ServedModel(card_of(smollm))
    status, reply = await post("/v1/chat/completions", messages=asking(picture(8, 8)))
    assert (status, reply["error"]["message"]) == (400, "messages: smollm takes only text, and no image")


async def test_only_allowed_hosts_are_asked_even_by_way_of_a_redirect(app, post, backend):
    async with file_server({"/private": TWO}) as (other, asked_of_other):
        routes = {"/one": ONE, "/moved": "/one", "/loop": "/loop", "/away": f"http://{other}/private"}
        async with file_server(routes | {"/large": bytes(25 << 20)}) as (host, asked):

            async def refusal(path):
                status, reply = await post("/generate", text="<image>", image_data=f"http://{host}{path}")
                return reply["error"]["message"] if status == 400 else status

            assert "mediaHosts" in await refusal("/one") and not asked
            app.state.settings = app.state.settings.model_copy(update={"media_hosts": [host]})
            assert await refusal("/moved") == 200 and contents(backend.jobs[0]) == [ONE]
            for path, named in {
                "/away": "mediaHosts",
                "/loop": "redirected",
                "/gone": "404",
                "/large": "24 MiB",
            }.items():
                assert named in await refusal(path)
    assert not asked_of_other


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://cdn.example.com/a", True),
        ("http://CDN.example.com:80/a", True),
        ("https://a.b.images.example/a", True),
        ("http://[::1]:9000/a", True),
        ("https://cdn.example.com:8443/a", False),
        ("https://images.example/a", False),
        ("https://notimages.example/a", False),
        ("https://cdn.example.com.other.example/a", False),
        ("https://cdn.example.com@other.example/a", False),
        ("https://user:secret@cdn.example.com/a", False),
        ("ftp://cdn.example.com/a", False),
    ],
)
def test_which_urls_a_list_allows(url, allowed):
    assert is_allowed(URL(url), ["Cdn.example.com", "*.images.example", "[::1]:9000"]) == allowed

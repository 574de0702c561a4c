"""A chat model: through the protocol, the terminal, and a real browser."""

import io

import httpx
import pytest

from lmkiln.cli.main import main
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.inference.decoding import Decoder
from tests.helpers import assistant, random_model, scripted, stored, user, with_template
from tests.serving.test_serving import served

MARKUP = '<img src=x onerror="document.title=1"><b>Hi</b> &amp;\n  there'


@pytest.fixture
def chat(tokenizer, monkeypatch):
    """A model that says MARKUP, ends its turn and would go on; and the prompts that it gets."""
    model, chatml = with_template(random_model("llama", 600, context=200), tokenizer)
    said = [*chatml.encode(MARKUP), chatml.special_ids["<|im_end|>"], *chatml.encode("more")]
    return model, chatml, scripted(monkeypatch, lambda _: said)


def test_the_server_uses_the_template_and_stops_at_the_end_of_a_turn(chat):
    model, chatml, prompts = chat
    with served(Decoder(model, chatml)) as client:
        (said,) = client.chat.completions.create(model="m", messages=[user("Hi")]).choices
    assert (said.message.content, said.finish_reason) == (MARKUP, "stop")
    assert chatml.decode(prompts[0]) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_only_the_named_origins_may_call_from_a_browser(chat):
    with served(Decoder(*chat[:2]), ["http://localhost:3000"]) as client:
        for origin, allowed in (("http://localhost:3000", True), ("http://localhost:3001", False)):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            headers["Access-Control-Request-Headers"] = "authorization,x-stainless-os"
            response = httpx.options(f"{client.base_url}chat/completions", headers=headers)
            assert (response.headers.get("Access-Control-Allow-Origin") == origin) == allowed
            assert response.is_success == allowed


def test_turns_from_a_pipe_are_one_conversation_that_forgets_its_start(
    chat, tmp_path, monkeypatch, capsys
):
    model, chatml, prompts = chat
    lines = "\ufeffOne\r\n\r\nTwo\r\nThree\r\n/clear\r\nFour".encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines)))
    assert main(["chat", str(stored(model, chatml, tmp_path)), "--system", "Be brief."]) == 0
    said, system = capsys.readouterr(), {"role": "system", "content": "Be brief."}
    assert said.out == f"{MARKUP}\n" * 4 and "2 turns" in said.err
    talks = [["One"], ["One", "Two"], ["Two", "Three"], ["Four"]]
    wanted = [
        [system, *[x for q in talk for x in (user(q), assistant(MARKUP))][:-1]] for talk in talks
    ]
    assert prompts == list(map(ChatTemplate(chatml).prompt, wanted))


@pytest.mark.slow
def test_the_page_chats_in_a_browser_and_a_reply_stays_text(chat, page):
    from playwright.sync_api import expect

    model, chatml, prompts = chat
    with served(Decoder(model, chatml)) as client:
        page.on("dialog", lambda dialog: dialog.accept("key"))
        page.set_viewport_size({"width": 320, "height": 560})
        page.goto(str(client.base_url).removesuffix("v1/"))
        expect(page.get_by_role("heading")).to_have_text("m", timeout=60_000)

        def say(text):
            page.get_by_label("Message").fill(text)
            page.keyboard.press("Enter") if len(text) % 2 else page.get_by_text("Send").click()
            expect(page.get_by_label("Message")).to_be_focused()
            expect(page.get_by_role("button", name="Send")).to_be_enabled(timeout=60_000)
            return page.get_by_role("log").locator("p").all_text_contents()

        assert say("<i>One</i>") == ["<i>One</i>", MARKUP]
        assert say("Two")[2:] == ["Two", MARKUP]
        assert prompts[1] == ChatTemplate(chatml).prompt(
            [user("<i>One</i>"), assistant(MARKUP), user("Two")]
        )
        assert page.locator("img, b, i").count() == 0 and page.title() == "lmkiln chat"
        assert len(say("Three") and say("Four")) == 8
        assert "no longer fit" in page.get_by_role("status").text_content()
        assert len(say("x " * 300)) == 8  # too long in itself, so it is handed back
        assert page.get_by_label("Message").input_value() == "x " * 300
        page.get_by_role("button", name="New chat").click()
        assert say("Five") == ["Five", MARKUP] and prompts[-1] == ChatTemplate(chatml).prompt(
            [user("Five")]
        )
        assert page.get_by_label("Message").bounding_box()["width"] > 200
        assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert (
        say("Six") == ["Five", MARKUP]
        and "lmkiln serve" in page.get_by_role("status").text_content()
    )

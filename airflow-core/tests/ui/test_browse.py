import pytest

from airflow_webhooks.core.ui.rendering import prose


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "The Dag's off. Run `a <b>`, the Dags' way.",
            "The Dag's off. Run <code>a &lt;b&gt;</code>, the Dags' way.",
        ),
        ("It has 'a`b', not '`<c>`'. Run `d`.", "It has 'a`b', not '`&lt;c&gt;`'. Run <code>d</code>."),
        ("It has " + repr('it\'s "`a`"') + ".", r"""It has 'it\'s "`a`"'."""),
        ("At '2026-01-05T10:00:00+00:00'.", "At '2026-01-05T10:00:00+00:00'."),
        ("At 2026-01-05T10:00:00+00:00.", 'At <time datetime="{0}">{0}</time>.'),
    ],
)
def test_a_message_shows_commands_and_times_as_such_and_quoted_text_as_it_is(message, shown):
    text = str(prose(message)).replace("&#39;", "'").replace("&#34;", '"')
    assert text == shown.format("2026-01-05T10:00:00+00:00")

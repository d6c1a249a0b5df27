"""The component that shows a result only while the inputs that produced it are unchanged.

The browser counts the changes of the inputs. A request carries that revision, and the response repeats it. A result
thus disappears at the first change, without a round trip, and one that arrives after a change never appears.
"""

from typing import Any

import gradio as gr

HEAD = """
<script>
window.inputTracker = Object.assign(new EventTarget(), {
  revision: 0,
  update(values) {
    const key = JSON.stringify(values);
    if (key !== this.key) {
      this.key = key;
      this.revision += 1;
      this.dispatchEvent(new Event("change"));
    }
    return this.revision;
  },
});
</script>
"""
SCRIPT = """
function render() {
  const isCurrent = props.value.revision === inputTracker.revision;
  const placeholder = '<p class="placeholder">Press Predict. The results appear here.</p>';
  element.querySelector(".columns").innerHTML = isCurrent ? props.value.html : placeholder;
}
inputTracker.addEventListener("change", render);
watch("value", render);
render();
"""
CSS = """
.columns { display: flex; gap: 16px; }
.columns > * { flex: 1; min-width: 0; }
.placeholder { padding: 120px 0; text-align: center; color: var(--body-text-color-subdued); }
h3 { margin-bottom: 4px; font-size: 15px; font-weight: 600; overflow-wrap: anywhere; }
img { width: 100%; height: auto; max-height: 58vh; object-fit: contain; object-position: left; }
nav { display: flex; gap: 16px; margin: 6px 0; }
a { color: var(--link-text-color); text-decoration: underline; }
li { margin: 3px 0; list-style: none; font-size: 15px; overflow-wrap: anywhere; }
.tag { display: inline-block; min-width: 22px; text-align: center; color: white; }
"""


def build_result_panel() -> gr.HTML:
    """Add the component to the current page. Its values come from ``make_panel_value``."""
    return gr.HTML(
        {},
        html_template='<div class="columns"></div>',
        css_template=CSS,
        js_on_load=SCRIPT,
        head=HEAD,
        apply_default_css=False,
        elem_id="results",
    )


def make_panel_value(revision: int, html: str) -> dict[str, Any]:
    return {"revision": revision, "html": html}


def get_tracking_script(input_count: int) -> str:
    """Return an event's ``js``, which replaces the first argument with the revision of the next ``input_count``."""
    return f"(_, ...values) => [window.inputTracker?.update(values.slice(0, {input_count})), ...values]"

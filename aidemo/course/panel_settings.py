"""The chat panel's folded controls. Each one writes straight into the ChatSession."""

import ipywidgets as widgets

from aidemo.chat import ChatSession
from aidemo.chat.sampling import checked_sampling

SLIDERS = {"temperature": (0, 2), "top_p": (0, 1), "min_p": (0, 1), "repeat_penalty": (1, 2)}
NUMBERS = {"top_k": "top_k (0: off)", "max_tokens": "max_tokens (0: off)"}


class Settings:
    def __init__(self, chat: ChatSession) -> None:
        self.chat = chat
        look = {"style": {"description_width": "12em"}, "layout": {"width": "95%"}}
        self.controls = {"system": widgets.Textarea(description="System prompt", rows=2, **look)}
        for name, (low, high) in SLIDERS.items():
            span = {"min": low, "max": high, "step": 0.01}
            self.controls[name] = widgets.FloatSlider(description=name, **span, **look)
        for name, label in NUMBERS.items():
            self.controls[name] = widgets.BoundedIntText(max=10**6, description=label, **look)
        self.refresh()
        for name, control in self.controls.items():
            control.continuous_update = False
            control.observe(lambda change, name=name: self._write(name, change["new"]), "value")
        self.view = widgets.Accordion([widgets.VBox(list(self.controls.values()))])
        self.view.set_title(0, "Settings")
        self.view.selected_index = None

    def refresh(self) -> None:
        """Show the chat's values, which code in another cell may have changed."""
        sampling = checked_sampling(self.chat.sampling)
        self._refreshing = True  # a slider clamps a value, and that must not be written back
        self.controls["system"].value = self.chat.system or ""
        for name in (*SLIDERS, *NUMBERS):
            self.controls[name].value = getattr(sampling, name) or self.controls[name].min
        self._refreshing = False

    def _write(self, name: str, value: object) -> None:
        if self._refreshing:
            return
        if name == "system":
            self.chat.system = str(value)
        else:
            self.chat.sampling[name] = (value or None) if name == "max_tokens" else value

"""How the rules say that they cannot do something."""

import linecache

from jax.extend.core import JaxprEqn

from specjit._ground import origins
from specjit._ground.errors import SpecjitError
from specjit._ground.reasons import Cause, Reason


class NoRuleError(SpecjitError):
    """No rule keeps the padding out of this. `file` and `line` are the user's, once located."""

    def __init__(self, why: Cause | None = None) -> None:
        super().__init__(why)
        self.why, self.primitive, self.file, self.line = why, "", "", 0

    @classmethod
    def after(cls, error: Exception) -> "NoRuleError":
        return cls(Reason.NOT_SYMBOLIC(error=str(error).strip().partition("\n")[0][:200]))

    def locate(self, equation: JaxprEqn) -> None:
        """Blame this equation, unless one inside it has been blamed."""
        self.primitive = self.primitive or equation.primitive.name
        traceback = equation.source_info.traceback
        if self.file or traceback is None:
            return
        frames = [frame for frame in traceback.frames if not origins.is_machinery(frame.file_name)]
        own = (frame for frame in frames if not origins.is_library_file(frame.file_name))
        if frame := next(own, frames[0] if frames else None):
            self.file, self.line = frame.file_name, frame.line_num

    @property
    def summary(self) -> Cause:
        if self.why and not self.primitive:
            return self.why
        return Reason.NO_RULE(primitive=self.primitive, detail=f" ({self.why})" if self.why else "")

    def __str__(self) -> str:
        if not self.file:
            return self.summary
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.summary}\n  at {self.file}:{self.line}: {source}".removesuffix(": ")

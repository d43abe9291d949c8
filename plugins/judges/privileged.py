"""The base class of judges that may see the task's reference solution."""

from pydantic import Field

from si2ca.core.interfaces.judge import Case, Judge


class PrivilegedJudge(Judge):
    """A judge that includes the reference solution in its prompt, if the task has one."""

    reference: bool = Field(
        True,
        description="Include the reference solution in the judge's prompt.",
        json_schema_extra={"search": False},
    )

    def get_reference(self, case: Case) -> str | None:
        """Return the reference solution, or None if it is blank or `reference` is false."""
        return case.reference if self.reference and (case.reference or "").strip() else None

"""What batch inference raises."""


class BatchError(Exception):
    """The data does not suit the model, or a job cannot go on."""


class BadRow(BatchError):
    """The model refused one row of a batch."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = row, cause

    def __str__(self) -> str:
        return f"row {self.row} of the batch: {self.cause}"

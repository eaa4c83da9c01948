"""Import and export of threads."""

from threadstore.transfer.exporter import Exported, export_threads
from threadstore.transfer.importer import Imported, import_threads

__all__ = ["Exported", "Imported", "export_threads", "import_threads"]

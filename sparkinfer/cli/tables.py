"""Tables as the user names them, and what the catalogue knows of them."""

from itertools import dropwhile

from pyspark.sql import SparkSession

from sparkinfer.cli.paths import unquote_uri


def table_in(name: str | None) -> str | None:
    return name.removeprefix("table:") if name and name.startswith("table:") else None


def details(spark: SparkSession, table: str) -> dict[str, str]:
    """Such as Type, Provider and Table Properties."""
    rows = spark.sql(f"DESCRIBE TABLE EXTENDED {table}").collect()
    return {row[0]: row[1] for row in dropwhile(lambda row: not row[0].startswith("# Detailed"), rows)}


def location(spark: SparkSession, table: str) -> str | None:
    """The folder of a table's files. A view has none."""
    found = details(spark, table).get("Location")
    return unquote_uri(found) if found else None


def database_location(spark: SparkSession, table: str) -> str | None:
    """The folder in which a new table of this name would be made."""
    database = table.rpartition(".")[0] or spark.catalog.currentDatabase()
    found = spark.catalog.getDatabase(database).locationUri
    return unquote_uri(found) if found else None

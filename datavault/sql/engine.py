"""A DuckDB connection that can read only the tables that it is given, and the parsing of what users type.

It opens no file and no socket, loads no extension, and sees no Python variable. It never spills to disk: DuckDB can
encrypt its temporary files only with an extension that it would have to download.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import duckdb

from peerloom.netflow.base.errors import UsageError

MEMORY_MB = 2048
SQL_LENGTH_MAX = 2**16

SyntaxNode = dict[str, Any]

_SETTINGS: dict[str, Any] = {
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,  # Shards are opened in Python, one at a time.
}
# Pads each number with zeros, after which text order is version order.
_BUILD_ORDER = r"""CREATE MACRO build_order(build VARCHAR) AS
    regexp_replace(regexp_replace(build, '\d+', '0000000000000000000\0', 'g'), '0*(\d{20})', '\1', 'g')"""
_ORDERINGS = ("COMPARE_LESSTHAN", "COMPARE_GREATERTHAN", "COMPARE_BETWEEN", "COMPARE_NOT_BETWEEN")  # As prefixes.
_OPERANDS = ("left", "right", "input", "lower", "upper")


def connect(memory_mb: int = MEMORY_MB) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"memory_limit": f"{memory_mb}MB", **_SETTINGS})
    connection.execute(f"{_BUILD_ORDER}; SET GLOBAL TimeZone = 'UTC'")
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")
    return connection


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """DuckDB's errors as ours. They name the cause and suggest names, and then quote SQL that we may have rewritten."""
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise UsageError(
            "the query needs more memory than it may use, and samples are never spilled to disk; "
            "select fewer columns or rows"
        ) from None
    except duckdb.PermissionException:
        raise UsageError("a query can read nothing but the dataset") from None
    except duckdb.Error as error:
        raise UsageError(str(error).partition("\n\nLINE ")[0].strip()) from None
    except RecursionError:
        raise UsageError("the SQL is nested too deeply") from None
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # How DuckDB reports Ctrl-C.
            raise KeyboardInterrupt from None
        raise


def parse(connection: duckdb.DuckDBPyConnection, sql: str) -> SyntaxNode:
    """The syntax tree of one SELECT statement. Anything else is refused."""
    if len(sql) > SQL_LENGTH_MAX or "\0" in sql or sql != sql.encode(errors="replace").decode():
        raise UsageError(f"SQL is UTF-8 text of at most {SQL_LENGTH_MAX:,} characters")
    if [statement.type for statement in connection.extract_statements(sql)] != [duckdb.StatementType.SELECT]:
        raise UsageError("a query is one SELECT statement, and changes nothing; a PIVOT must list its values with IN")
    tree: SyntaxNode = json.loads(connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0][0])
    if tree["error"]:
        raise UsageError(tree["error_message"])
    return tree


def expressions(tree: object) -> Iterator[SyntaxNode]:
    """Every expression in a syntax tree, outer ones first."""
    if isinstance(tree, dict) and "class" in tree:
        yield tree
    for inner in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from expressions(inner)


def with_builds_ordered(connection: duckdb.DuckDBPyConnection, sql: str) -> str:
    """The statement, with `_build` compared as a version. As text, '1.10' would come before '1.4'."""
    tree = parse(connection, sql)
    compared = list(filter(_compares_build, expressions(tree)))
    constants = [node[key]["literal"] for node in compared for key in _OPERANDS if "literal" in node.get(key, ())]
    if any(constant["kind"] != "STRING" for constant in constants):
        raise UsageError("_build is text, so compare it with a build in quotes, such as '1.4'")
    if not (compared := [node for node in compared if node["type"].startswith(_ORDERINGS)]):
        return sql
    call = next(expressions(parse(connection, "SELECT build_order('')")))
    for node in compared:
        node |= {key: _with_argument(call, node[key]) for key in _OPERANDS if key in node}
    return str(connection.execute("SELECT json_deserialize_sql(?)", [json.dumps(tree)]).fetchall()[0][0])


def _compares_build(node: SyntaxNode) -> bool:
    return any(node[key].get("column_names", [""])[-1].lower() == "_build" for key in _OPERANDS if key in node)


def _with_argument(call: SyntaxNode, argument: SyntaxNode) -> SyntaxNode:
    return call | {"arguments": [call["arguments"][0] | {"expression": argument}]}

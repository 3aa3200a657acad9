"""Asks a SQLite database a question, under a grammar that knows only its real tables and columns.

Usage: python examples/text_to_sql.py [MODEL [DATABASE QUESTION]]
"""

import re
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import mlx_engine
from mlx_engine import Grammar

SAMPLE = """
CREATE TABLE books (title TEXT, year INTEGER);
CREATE TABLE authors (name TEXT, country TEXT);
INSERT INTO books VALUES ('Emma', 1815), ('Dracula', 1897), ('Ulysses', 1922);
INSERT INTO authors VALUES ('Jane Austen', 'England'), ('James Joyce', 'Ireland');
"""


def open_read_only(path):
    if path:
        return sqlite3.connect(Path(path).resolve().as_uri() + "?mode=ro", uri=True)
    database = sqlite3.connect(":memory:")
    database.executescript(SAMPLE + "PRAGMA query_only = ON;")
    return database


def identifier(database, name):
    """A name as SQL, quoted only where it must be, then as a GBNF literal."""
    sql = '"' + name.replace('"', '""') + '"'
    if re.fullmatch(r"[A-Za-z_]\w*", name):
        try:
            if database.execute(f"SELECT {name} FROM (SELECT 'x' AS {sql})").fetchone() == ("x",):
                sql = name
        except sqlite3.OperationalError:
            pass  # a keyword
    return '"' + "".join(f"\\U{ord(char):08x}" for char in sql) + '"'


def query_grammar(database, tables):
    rules = [
        "root ::= " + " | ".join(f"query{n}" for n in range(len(tables))),
        'test ::= (" = " | " < " | " > " | " LIKE ") ("-"? [0-9]{1,12} | "\'" [^\'\\x00-\\x1f]{0,40} "\'")',
    ]
    for n, table in enumerate(tables):
        columns = database.execute("SELECT name FROM pragma_table_info(?)", (table,))
        rules += [
            f"column{n} ::= " + " | ".join(identifier(database, name) for (name,) in columns.fetchall()),
            f'query{n} ::= "SELECT " ("*" | "COUNT(*)" | column{n} (", " column{n}){{0,5}}) " FROM " '
            f'{identifier(database, table)} (" WHERE " column{n} test)? (" ORDER BY " column{n} " DESC"?)? ";"',
        ]
    return Grammar.gbnf("\n".join(rules))


path, question = sys.argv[2:4] or (None, "Which books have a year after 1850?")
with closing(open_read_only(path)) as database, mlx_engine.load(*sys.argv[1:2]) as engine:
    tables = dict(database.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'"))
    prompt = "\n".join([*tables.values(), f"Write one SQL query for this question: {question}"])
    query = engine.chat(prompt, grammar=query_grammar(database, tables), temperature=0).text
    print(query)
    print(database.execute(query).fetchall())

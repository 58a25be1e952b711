"""Counting statements, with the server as the judge."""

import random

import pytest
from psycopg.rows import tuple_row

from sql.statement_count import first_words

STATEMENTS = [
    "SELECT 1",
    "SELECT ';', 'it''s;', '--', '/*'",
    r"SELECT E'\';', e'\\', U&';'",
    'SELECT 1 AS ";", 2 AS "a"";"',
    "SELECT $$;$$, $a$ $$; $b$ $a$, $é$;$é$",
    "SELECT 1 AS a$b$, 2 AS é$b$",
    "SELECT 1 /* ; /* ; */ ' */ + 1",
    "SELECT (1) -- ; '\n",
    "SELECT date'2030-01-01', 2-/**/-1",
    "DO $$ BEGIN PERFORM 1; END $$",
    "CREATE OR REPLACE RULE r AS ON INSERT TO t DO ALSO (NOTIFY a; NOTIFY b)",
]
BETWEEN = [";", " ;\n", ";;", "; -- ;\r", ";/* ; */;"]


def test_it_agrees_with_the_server(db):
    db.rows("CREATE TABLE t ()")
    chance = random.Random(1)
    for _ in range(300):
        chosen = chance.choices(STATEMENTS, k=chance.randint(1, 4))
        text = chance.choice(["", ";", "/* */"])
        text += "".join(statement + chance.choice(BETWEEN) for statement in chosen[:-1])
        text += chosen[-1] + chance.choice(["", *BETWEEN])
        cursor, results = db.conn.cursor(row_factory=tuple_row).execute(text), 1
        while cursor.nextset():
            results += 1
        assert results == len(chosen), text
        assert first_words(text.encode()) == [each.split()[0].encode() for each in chosen], text


@pytest.mark.parametrize(
    "text",
    [
        r"SELECT '\'; SELECT 1 --'",
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END",
    ],
)
def test_it_does_not_guess(text):
    assert first_words(text.encode()) is None

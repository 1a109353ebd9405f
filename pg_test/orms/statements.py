"""Runs statements through Django and SQLAlchemy, with and without the extension.

The argument is the server's socket folder. For each statement it prints a line of JSON with both answers and the plan.
"""

import json
import sys

import django
import sqlalchemy as sa
from django.conf import settings
from django.db import connection, models
from django.db.models import Exists, OuterRef, Q
from django.db.models.lookups import IsNull
from sqlalchemy import orm

MODES = ("off", "auto")
EXPLAIN = "EXPLAIN (ANALYZE, FORMAT JSON) "


def report(name, answers, plan):
    stock, ours = (sorted(answer) for answer in answers)
    print(json.dumps({"name": name, "stock": stock, "ours": ours, "plan": plan}))


def django_queries():
    def model(table, **fields):
        meta = type("Meta", (), {"db_table": table})
        return type(table, (models.Model,), {"__module__": __name__, "Meta": meta, **fields})

    number = models.IntegerField
    parent = model("parent", owner=number(), code=number(null=True), title=models.TextField())
    key = models.ForeignKey(parent, models.CASCADE, related_name="children")
    child = model("child", parent=key, kind=number(), person=number(), code=number(null=True))
    watched = child.objects.filter(parent=OuterRef("pk"), person=77)
    same_code = Q(code=OuterRef("code")) | Q(IsNull(OuterRef("code"), True), code__isnull=True)
    either = child.objects.filter(Q(code=OuterRef("pk")) | Q(person=OuterRef("pk")))
    return {
        "distinct": parent.objects.filter(children__kind=1).distinct(),
        "distinct or": parent.objects.filter(Q(owner=7) | Q(children__kind=1)).distinct(),
        "or exists": parent.objects.filter(Q(owner=7) | Exists(watched)),
        "or in": parent.objects.filter(Q(owner=7) | Q(pk__in=child.objects.filter(person=77).values("parent"))),
        "first page": parent.objects.filter(Q(owner=7) | Exists(watched)).order_by("-pk")[:20],
        "null-safe": parent.objects.filter(Exists(child.objects.filter(same_code)), owner__lt=20),
        "neither": parent.objects.filter(~Exists(either), owner__lt=20),
    }


def run_django(host):
    database = {"ENGINE": "django.db.backends.postgresql", "HOST": host, "NAME": "postgres", "USER": "postgres"}
    settings.configure(
        INSTALLED_APPS=[__name__], DATABASES={"default": database}, DEFAULT_AUTO_FIELD="django.db.models.AutoField"
    )
    django.setup()
    for name, query in django_queries().items():
        answers = []
        for mode in MODES:
            connection.cursor().execute(f"SET winnow.mode = {mode}")
            answers.append([row.pk for row in query.all()])
        report(f"django {name}", answers, json.loads(query.explain(format="json", analyze=True)))


class Base(orm.DeclarativeBase):
    pass


class Parent(Base):
    __tablename__ = "parent"
    id = sa.Column(sa.Integer, primary_key=True)
    owner = sa.Column(sa.Integer)
    code = sa.Column(sa.Integer)
    title = sa.Column(sa.Text)
    children = orm.relationship("Child", back_populates="parent")


class Child(Base):
    __tablename__ = "child"
    id = sa.Column(sa.Integer, primary_key=True)
    parent_id = sa.Column(sa.ForeignKey("parent.id"))
    kind = sa.Column(sa.Integer)
    person = sa.Column(sa.Integer)
    code = sa.Column(sa.Integer)
    parent = orm.relationship(Parent, back_populates="children")


def alchemy_queries():
    parents, same_code = sa.select(Parent), Child.code.is_not_distinct_from(Parent.code)
    return {
        "distinct": parents.join(Parent.children).where(Child.kind == 1).distinct(),
        "or any": parents.where((Parent.owner == 7) | Parent.children.any(Child.person == 77)),
        "or has": sa.select(Child).where((Child.person == 77) | Child.parent.has(Parent.owner == 7)),
        "null-safe join": parents.join(Child, same_code).where(Parent.owner < 5, Child.kind == 1),
        "null-safe anti": parents.where(Parent.owner < 20, ~sa.exists().where(same_code)),
    }


def run_alchemy(host):
    engine = sa.create_engine(sa.URL.create("postgresql+psycopg", "postgres", query={"host": host}))
    sent = []
    sa.event.listen(engine, "before_cursor_execute", lambda *call: sent.append(call[2:4]))
    with orm.Session(engine) as session:
        for name, query in alchemy_queries().items():
            answers = []
            for mode in MODES:
                session.execute(sa.text(f"SET winnow.mode = {mode}"))
                answers.append([row.id for row in session.scalars(query)])
            text, parameters = sent[-1]
            plan = session.connection().exec_driver_sql(EXPLAIN + text, parameters).scalar()
            report(f"sqlalchemy {name}", answers, plan)


if __name__ == "__main__":
    run_django(sys.argv[1])
    run_alchemy(sys.argv[1])

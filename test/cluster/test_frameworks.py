"""The programs of docs/frameworks.md, each through the same scenes, and that page's traps."""

import functools
import importlib.util
import re
import shutil
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ROOT, Server, wait_until
from harness.drivers import EXAMPLES
from harness.marks import needs, runs_once
from harness.npm import KNEX_PACKAGE, NODE_POSTGRES_PACKAGE, npm_package

pytestmark = runs_once
slow = pytest.mark.slow

ROLES = """
    CREATE ROLE shop_owner LOGIN IN ROLE eventloom_admin, eventloom_writer, eventloom_service;
    CREATE ROLE shop_api LOGIN IN ROLE eventloom_writer, eventloom_service"""
NO_SCOPE = "no tenant is in scope"
TENANTS = ("acme", "globex")

DJANGO_REQUEST = """
import sys, django, django.test
django.setup()
tenant, user, cart, command_id, sku = sys.argv[1:]
print(django.test.Client(SERVER_NAME="localhost").post(
    f"/carts/{cart}/items", {"sku": sku}, HTTP_X_TENANT=tenant, HTTP_X_USER=user,
    HTTP_IDEMPOTENCY_KEY=command_id).content.decode())
"""


def needs_modules(*modules):
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


class Shop:
    """A copy of one example, with a database in which two tenants have the same two products."""

    def __init__(self, server, directory):
        self.db = server.create_database()
        self.directory = shutil.copytree(EXAMPLES / self.example, directory / "example")
        self.db.execute("GRANT CREATE ON SCHEMA public TO shop_owner;"
                        f"ALTER DATABASE {self.db.name} SET eventloom.refuse_exposure = on;"
                        "SELECT eventloom.enable_multi_tenancy()")
        self.run("shop_owner", *self.first_migration)
        for tenant in TENANTS:
            self.db.execute("SELECT eventloom.create_tenant(%s)", [tenant], "shop_owner")
            self.query(tenant, "INSERT INTO products (sku) VALUES ('anvil'), ('rope');"
                               "INSERT INTO items (command_id, cart, sku)"
                               "VALUES ('old', 'cart-0', 'rope')")
        self.run("shop_owner", *self.all_migrations)

    def run(self, role, *command, **options):
        environment = {"PGDATABASE": self.db.name, "PGUSER": role,
                       "DJANGO_SETTINGS_MODULE": "settings"}
        return self.db.server.run(*command, env=environment, cwd=self.directory, timeout=120,
                                  **options)

    def begin(self, tenant):
        conn = self.db.connect(user="shop_api", autocommit=False)
        conn.execute("SELECT eventloom.set_tenant(%s)", [tenant])
        return conn

    def query(self, tenant, query):
        with self.begin(tenant) as conn:
            cursor = conn.execute(query)
            return cursor.fetchall() if cursor.description is not None else []

    def add(self, tenant, cart, command_id, sku):
        """The answer to a request, after the SQLSTATEs for which it was tried again."""
        result = self.run("shop_api", *self.request, tenant, "u-17", cart, command_id, sku)
        return [*re.findall(r"conflict (\w{5})", result.stderr), result.stdout.strip()]

    def add_against(self, rival, *request):
        """Commit the rival once the request waits for it. Returns that statement and the answer."""
        with ThreadPoolExecutor() as pool, rival:
            answer = pool.submit(self.add, *request)
            [(statement,)] = wait_until(lambda: self.db.execute(
                "SELECT query FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))",
                [rival.info.backend_pid]), "the request to wait")
        return statement.split()[0].rstrip(";").upper(), answer.result()

    def cart(self, tenant, cart):
        """The skus in the cart's rows, and those in its events."""
        return tuple([sku for (sku,) in self.query(tenant, query)] for query in (
            f"SELECT sku FROM items WHERE cart = '{cart}' ORDER BY sku",
            f"SELECT data->>'sku' FROM eventloom.read_stream('{cart}')"))

    def findings(self):
        return self.db.execute("SELECT rule, object FROM eventloom.validate_tenancy()",
                               user="shop_owner")

    def migrate(self, step):
        """Run one more migration, and return all that the tool printed if it failed."""
        path = self.directory / self.next_path
        path.write_text(self.next_migration % step)
        try:
            result = self.run("shop_owner", *self.all_migrations, check=False)
        finally:
            path.unlink()
        return result.stdout + result.stderr if result.returncode else ""


class Django(Shop):
    example = "django_shop"
    request = [sys.executable, "-c", DJANGO_REQUEST]
    all_migrations = [sys.executable, "-B", "-m", "django", "migrate"]
    first_migration = [*all_migrations, "shop", "0001"]
    next_path = "shop/migrations/0003_next.py"
    next_migration = ("from django.db import migrations, models\n"
                      "class Migration(migrations.Migration):\n"
                      "    dependencies = [('shop', '0002_titles')]\n"
                      "    operations = [%s]\n")


class SQLAlchemy(Shop):
    example = "sqlalchemy_shop"
    request = [sys.executable, "carts.py"]
    all_migrations = [sys.executable, "-B", "-m", "alembic", "upgrade", "head"]
    first_migration = [*all_migrations[:-1], "tables"]
    next_path = "migrations/versions/next.py"
    next_migration = ("from alembic import op\nimport sqlalchemy as sa\n"
                      "revision, down_revision = 'next', 'titles'\n"
                      "def upgrade():\n    %s\n")


class Knex(Shop):
    example = "knex_shop"
    request = ["node", "carts.mjs"]
    tool = ["node", "../node_modules/knex/bin/cli.js", "--knexfile", "knexfile.mjs"]
    all_migrations = [*tool, "migrate:latest"]
    first_migration = [*tool, "migrate:up"]
    next_path = "migrations/3_next.mjs"
    next_migration = "export async function up(knex) { %s }\nexport async function down() {}\n"

    def __init__(self, server, directory):
        packages = npm_package(KNEX_PACKAGE, NODE_POSTGRES_PACKAGE).parent
        (directory / "node_modules").symlink_to(packages)
        super().__init__(server, directory)


MARKS = {Django: needs_modules("django", "psycopg2"),
         SQLAlchemy: needs_modules("sqlalchemy", "alembic", "psycopg2"),
         Knex: needs("node", "npm")}


def case(framework):
    return pytest.param(framework, marks=[slow, MARKS[framework]], id=framework.__name__)


@pytest.fixture(scope="module")
def server():
    """Not the shared server, because the roles have fixed names."""
    with Server() as own:
        own.create_database().execute(ROLES)
        yield own


@pytest.fixture(scope="module")
def shops(server, tmp_path_factory):
    """Returns a framework's shop. Tests share it, so each uses carts of its own."""
    return functools.cache(
        lambda framework: framework(server, tmp_path_factory.mktemp(framework.example)))


@pytest.fixture(params=[case(framework) for framework in MARKS])
def shop(request, shops):
    return shops(request.param)


def test_the_guide_shows_the_tested_code():
    page = (ROOT / "docs/frameworks.md").read_text()
    blocks = re.findall(r"(?:<!-- tested in (\S+) -->\n)?```(?:python|js)\n(.*?)```", page, re.S)
    assert blocks
    for path, code in blocks:
        assert path, code
        source = (ROOT / path).read_text()
        assert any(textwrap.indent(code, " " * depth) in source for depth in (0, 4, 8)), code


def test_migrations_keep_policies_and_capture(shop):
    assert shop.findings() == []
    for tenant in TENANTS:
        assert shop.query(tenant, "SELECT tenant, title FROM products ORDER BY sku") == [
            (tenant, "ANVIL"), (tenant, "ROPE")]
        assert shop.query(tenant, """SELECT data->'new'->>'title' FROM eventloom.events
                                     WHERE type = 'RowUpdated' ORDER BY 1""") == [
            ("ANVIL",), ("ROPE",)]


def test_a_request_and_its_repeat(shop):
    command_id = "Ångström's \"first\" :a $1 %s ?"
    assert shop.add("acme", "cart-1", command_id, "anvil") == ["added"]
    assert shop.add("acme", "cart-1", command_id, "anvil") == ["repeated"]
    assert shop.add("acme", "cart-1", "another", "anvil") == ["refused"]
    assert shop.add("globex", "cart-1", command_id, "anvil") == ["added"]
    for tenant in TENANTS:
        assert shop.cart(tenant, "cart-1") == (["anvil"], ["anvil"])
        assert shop.query(tenant, "SELECT metadata FROM eventloom.read_stream('cart-1')") == [
            ({"user": "u-17"},)]


def rival(shop, cart, command_id, sku):
    """An open transaction that has added an item, and holds the tenant's lock."""
    conn = shop.begin("acme")
    conn.execute("INSERT INTO items (command_id, cart, sku) VALUES (%s, %s, %s)",
                 [command_id, cart, sku])
    conn.execute("""SELECT eventloom.append(%s, 'any', %s::text, jsonb_build_object(
                        'type', 'ItemAdded', 'data', jsonb_build_object('sku', %s::text)))""",
                 [cart, command_id, sku])
    return conn


def failed_statement(shop, cart):
    """The statement that the server last refused with a conflict on this cart."""
    return re.findall(rf'wrong expected version for stream "{cart}".*?STATEMENT:  (.*?)$',
                      shop.db.server.log_text(), re.S | re.M)[-1]


def test_a_conflict_at_the_call(shop):
    """The request has read the version, and waits to insert its row."""
    other = rival(shop, "cart-2", "rival-2", "rope")
    other.execute("LOCK items IN SHARE MODE")
    assert shop.add_against(other, "acme", "cart-2", "c-2", "anvil") == (
        "INSERT", ["LM001", "added"])
    assert "append_on_commit" in failed_statement(shop, "cart-2")
    assert shop.cart("acme", "cart-2") == (["anvil", "rope"], ["rope", "anvil"])


def test_a_conflict_at_the_commit_is_decided_again(shop):
    other = rival(shop, "cart-3", "rival-3", "anvil")
    assert shop.add_against(other, "acme", "cart-3", "c-3", "anvil") == (
        "COMMIT", ["LM001", "refused"])
    assert shop.cart("acme", "cart-3") == (["anvil"], ["anvil"])


def test_two_attempts_at_once(shop):
    other = rival(shop, "cart-4", "c-4", "anvil")
    assert shop.add_against(other, "acme", "cart-4", "c-4", "anvil") == (
        "INSERT", ["23505", "repeated"])
    assert shop.cart("acme", "cart-4") == (["anvil"], ["anvil"])


def test_another_error_is_not_retried(shop):
    result = shop.run("shop_api", *shop.request, "acme", "u-17", "cart-5", "c-5", "unknown",
                      check=False)
    assert result.returncode == 1 and "violates foreign key constraint" in result.stderr
    assert shop.cart("acme", "cart-5") == ([], [])


DJANGO_TRAPS = """
import django, django.test
from django.conf import settings
from django.db import transaction
from django.http import HttpResponse
from django.urls import path
django.setup()
from shop.scope import select

def scope(get_response):
    def middleware(request):
        select("SELECT eventloom.set_tenant('acme')")
        return get_response(request)
    return middleware

def atomic_scope(get_response):
    return transaction.atomic(scope(get_response))

def append(cart, expected):
    select("SELECT eventloom.append_on_commit(%s, %s, NULL, %s)", cart, expected, '{"type": "A"}')

@transaction.non_atomic_requests
def fails(request):
    append("cart-6", "any")
    raise ValueError

def catches(request):
    try:
        select("SELECT eventloom.set_tenant('acme')")
        append("cart-7", "stream_exists")
    except django.db.DatabaseError:
        pass
    return HttpResponse()

urlpatterns = [path("reads", lambda request: select("SELECT eventloom.head_offset()")),
               path("fails", fails), path("catches", catches)]
settings.ROOT_URLCONF = "__main__"
for middleware, url in [(["__main__.scope"], "/reads"), ([], "/catches"),
                        (["__main__.atomic_scope"], "/fails")]:
    settings.MIDDLEWARE = middleware
    response = django.test.Client(SERVER_NAME="localhost", raise_request_exception=False).get(url)
    print(response.status_code, getattr(response.exc_info[1].__cause__, "pgcode", None))
"""


@slow
@MARKS[Django]
def test_django_request_traps(shops):
    shop = shops(Django)
    output = shop.run("shop_api", sys.executable, "-c", DJANGO_TRAPS).stdout
    assert output.splitlines() == ["500 LM003", "500 LM001", "500 None"]
    assert shop.query("acme", "SELECT eventloom.stream_version('cart-6')") == [(1,)]


@slow
@MARKS[Django]
def test_django_migration_traps(server, tmp_path):
    shop = Django(server, tmp_path)
    shop.run("shop_owner", sys.executable, "-m", "django", "makemigrations", "--check", "--dry-run")
    assert NO_SCOPE in shop.migrate("""
        migrations.AddField('Item', 'n', models.IntegerField(null=True)),
        migrations.AlterField('Item', 'n', models.IntegerField(default=1))""")
    assert "used in a policy" in shop.migrate(
        "migrations.AlterField('Item', 'tenant', models.CharField(max_length=50))")
    assert shop.migrate("""
        migrations.AddField('Item', 'n', models.IntegerField(default=1)),
        migrations.RenameField('Product', 'title', 'name'),
        migrations.AlterModelTable('Product', 'goods'),
        migrations.AddField('Item', 'code', models.TextField(null=True, unique=True)),
        migrations.AddField('Item', 'a', models.ForeignKey('Product', models.CASCADE, null=True)),
        migrations.AddField('Item', 'b', models.ForeignKey('Product', models.CASCADE, null=True,
                                                           db_constraint=False))""") == ""
    assert sorted(rule for rule, _ in shop.findings()) == [
        "foreign_key_without_tenant", "unique_without_tenant"]


@slow
@MARKS[SQLAlchemy]
def test_alembic_traps(server, tmp_path):
    shop = SQLAlchemy(server, tmp_path)
    rebuild = "with op.batch_alter_table('items', recreate='always'): pass"
    assert NO_SCOPE in shop.migrate(rebuild)
    assert NO_SCOPE in shop.migrate("op.alter_column('products', 'sku', type_=sa.String(50))")
    assert shop.migrate("""op.execute('''SELECT eventloom.run_as_owner('products',
        'ALTER TABLE public.products ALTER sku TYPE varchar(50)')''')
    op.alter_column('products', 'title', type_=sa.String(50))
    with op.batch_alter_table('items') as batch: batch.add_column(sa.Column('n', sa.Integer))
    """) == ""
    assert shop.findings() == []
    assert shop.db.value("SELECT count(DISTINCT tenant) FROM items") == 2


@slow
@MARKS[Knex]
def test_knex_migration_traps(server, tmp_path):
    shop = Knex(server, tmp_path)
    assert NO_SCOPE in shop.migrate("""await knex.schema.alterTable('items', (table) =>
        table.foreign(['tenant', 'sku'], 'k').references(['tenant', 'sku']).inTable('products'))""")
    logged = len(server.log_text())
    assert shop.migrate("""
        await knex.schema.alterTable('products', (table) => table.string('title', 50).alter());
        await knex.schema.createTableLike('copy', 'items')""") == ""
    assert 'captured table "products" makes no events' in server.log_text()[logged:]
    assert shop.findings() == [("table_not_protected", "public.copy")]


@slow
@MARKS[Knex]
def test_a_backfill_leaves_no_scope_to_the_next_migration(server, tmp_path):
    """Knex runs all pending migrations in one transaction."""
    shop = Knex(server, tmp_path)
    shop.db.execute("""DELETE FROM knex_migrations WHERE name LIKE '2%';
                       ALTER TABLE products DROP title""")
    assert NO_SCOPE in shop.migrate("await knex('items').select()")

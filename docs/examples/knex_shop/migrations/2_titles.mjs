export async function up(knex) {
  await knex.schema.alterTable('products', (table) => table.text('title'));
  for (const tenant of await knex('eventloom.tenants').where({ state: 'active' }).pluck('tenant')) {
    await knex.raw('SELECT eventloom.set_tenant(?)', [tenant]);
    await knex('products').update({ title: knex.raw('upper(sku)') });
  }
  await knex.raw("SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL eventloom.tenant = ''");
  await knex.schema.alterTable('products', (table) => table.dropNullable('title'));
  await knex.raw(`SELECT eventloom.run_as_owner('items',
    'ALTER TABLE public.items ADD FOREIGN KEY (tenant, sku) REFERENCES public.products')`);
}

export async function down() {
  throw new Error('This migration cannot be undone.');
}

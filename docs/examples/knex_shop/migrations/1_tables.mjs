export async function up(knex) {
  await knex.schema.createTable('products', (table) => {
    table.text('tenant');
    table.text('sku');
    table.primary(['tenant', 'sku']);
  });
  await knex.schema.createTable('items', (table) => {
    table.text('tenant');
    table.text('command_id');
    table.text('cart').notNullable();
    table.text('sku').notNullable();
    table.primary(['tenant', 'command_id']);
  });
  await knex.raw(`
    SELECT eventloom.protect_table('products'), eventloom.protect_table('items');
    SELECT eventloom.capture_table('products', 'product-');
    GRANT SELECT, INSERT, UPDATE, DELETE ON products, items TO shop_api`);
}

export async function down() {
  throw new Error('This migration cannot be undone.');
}

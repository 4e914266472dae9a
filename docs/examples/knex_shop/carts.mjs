// eventloom from Knex. docs/frameworks.md describes it.
import createKnex from 'knex';
import config from './knexfile.mjs';

const ATTEMPTS = 5;
const RETRIED = ['LM001', '23505'];    // another command came first, or another attempt at this one

const knex = createKnex(config);

async function inTenant(tenant, user, work) {
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    try {
      return await knex.transaction(async (trx) => {    // without await, the catch sees nothing
        await trx.raw('SELECT eventloom.set_tenant(?), eventloom.set_metadata(?)',
          [tenant, JSON.stringify({ user })]);
        return work(trx);
      });
    } catch (error) {
      if (!RETRIED.includes(error.code)) throw error;
      console.warn('conflict', error.code);
    }
  }
  return 'busy';
}

async function addItem(trx, cart, commandId, sku) {
  const { version } = await trx.first(trx.raw('eventloom.stream_version(?) AS version', [cart]));
  const inCart = await trx('items').where({ cart, sku }).first();
  const earlier = await trx.raw('SELECT FROM eventloom.read_append(?::text)', [commandId]);
  if (earlier.rowCount > 0) return 'repeated';
  if (inCart) return 'refused';
  await trx('items').insert({ command_id: commandId, cart, sku });
  await trx.raw('SELECT eventloom.append_on_commit(?, ?, ?::text, ?)',
    [cart, version, commandId, JSON.stringify({ type: 'ItemAdded', data: { sku } })]);
  return 'added';
}

const [tenant, user, ...command] = process.argv.slice(2);
try {
  console.log(await inTenant(tenant, user, (trx) => addItem(trx, ...command)));
} finally {
  await knex.destroy();
}

// Connects as PGHOST etc. say.
export default { client: 'pg', connection: {}, migrations: { loadExtensions: ['.mjs'] } };

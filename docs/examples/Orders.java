// eventloom from JDBC and HikariCP. docs/drivers.md describes the commands. Connects to JDBC_URL.

import com.zaxxer.hikari.HikariDataSource;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.postgresql.util.PSQLException;

public final class Orders {
    private static final int ATTEMPTS = 10;
    private static final HikariDataSource POOL = new HikariDataSource();

    private static List<Object[]> query(Connection conn, String sql, Object... values)
            throws SQLException {
        try (PreparedStatement statement = conn.prepareStatement(sql)) {
            for (int i = 0; i < values.length; i++) {
                statement.setObject(i + 1, values[i]);
            }
            List<Object[]> rows = new ArrayList<>();
            ResultSet result = statement.executeQuery();
            while (result.next()) {
                Object[] row = new Object[result.getMetaData().getColumnCount()];
                for (int i = 0; i < row.length; i++) {
                    row[i] = result.getObject(i + 1);
                }
                rows.add(row);
            }
            return rows;
        }
    }

    private static List<Object[]> query(String sql, Object... values) throws SQLException {
        try (Connection conn = POOL.getConnection()) {
            return query(conn, sql, values);
        }
    }

    /** Every attempt carries the same command id, so at most one of them stores the event. */
    static void add(String tenant, String order, String commandId, String sku) throws Exception {
        for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
            try {
                Object version = query(
                    "SELECT eventloom.stream_version(?, tenant => eventloom.set_tenant(?))",
                    order, tenant).get(0)[0];
                // Your decision goes here. JSON from your own library goes in as a String too.
                String event = "{\"type\": \"ItemAdded\"}";
                Object[] result = query("""
                    SELECT stream_version, was_idempotent_replay
                    FROM eventloom.append(eventloom.set_tenant(?), ?, ?, ?,
                        ?::jsonb || jsonb_build_object('data', jsonb_build_object('sku', ?)))""",
                    tenant, order, version, commandId, event, sku).get(0);
                System.out.println(((Boolean) result[1] ? "retried " : "stored ") + result[0]);
                return;
            } catch (PSQLException error) {
                String state = String.valueOf(error.getSQLState());
                if (state.equals("LM001")) {
                    System.out.println("conflict " + error.getServerErrorMessage().getDetail());
                } else if (state.matches("08...|57...|55P03")) {
                    // A timeout, a shutdown or a lost connection: stored or not.
                    System.out.println("no answer");
                    Thread.sleep(100L * attempt);
                } else {
                    throw error;
                }
            }
        }
        throw new IllegalStateException("gave up");
    }

    /** The scope ends with the transaction, so the connection returns to the pool without one. */
    static void count(String... tenants) throws SQLException {
        for (String tenant : tenants) {
            try (Connection conn = POOL.getConnection()) {
                conn.setAutoCommit(false);
                query(conn, "SELECT eventloom.set_tenant(?)", tenant);
                Object count = query(conn, "SELECT count(*) FROM eventloom.events").get(0)[0];
                conn.commit();
                System.out.println(tenant + " " + count);
            }
        }
    }

    /** From the checkpoint on. The id of the last event shows whether it is still in the log. */
    private static void followLog(String tenant) throws SQLException {
        Object[] last = query("""
            SELECT saved, (SELECT event_id FROM eventloom.read_log(0, 1, saved, backward => true))
            FROM eventloom.checkpoint('mailer', 1, tenant => eventloom.set_tenant(?)) saved""",
            tenant).get(0);
        while (true) {
            Object after = last[0];
            Object afterId = last[1];
            query("""
                SELECT eventloom.wait_for_events(?, '5 s', after_event_id => ?,
                                                 tenant => eventloom.set_tenant(?))""",
                after, afterId, tenant);
            List<Object[]> page = query("""
                SELECT tenant_offset, event_id, data->>'sku'
                FROM eventloom.read_log(?, after_event_id => ?, tenant => eventloom.set_tenant(?))""",
                after, afterId, tenant);
            for (Object[] event : page) {
                System.out.println(event[0] + " " + event[2]); // your handler goes here
            }
            if (!page.isEmpty()) {
                last = page.get(page.size() - 1);
                // The wait returns at once, and undoes the save if the page has left the log.
                query("""
                    SELECT eventloom.wait_for_events(saved, '0 s', after_event_id => ?)
                    FROM eventloom.save_checkpoint('mailer', 1, ?, ?,
                                                   tenant => eventloom.set_tenant(?)) saved""",
                    last[1], after, last[0], tenant);
            }
        }
    }

    /** At least once: after a crash, the last page comes again. */
    static void consume(String tenant) throws SQLException {
        while (true) {
            try {
                followLog(tenant);
            } catch (PSQLException error) {
                // The checkpoint or the log went back.
                if (!String.valueOf(error.getSQLState()).matches("LM008|LM011")) {
                    throw error;
                }
                System.out.println("rewound");
            }
        }
    }

    public static void main(String[] args) throws Exception {
        POOL.setJdbcUrl(System.getenv("JDBC_URL"));
        POOL.setMinimumIdle(1);
        POOL.setMaximumPoolSize(4);
        // PgBouncer before 1.21 cannot follow prepared statements.
        POOL.addDataSourceProperty("prepareThreshold", "0");
        try (POOL) {
            switch (args[0]) {
                case "add" -> add(args[1], args[2], args[3], args[4]);
                case "count" -> count(Arrays.copyOfRange(args, 1, args.length));
                case "consume" -> consume(args[1]);
                default -> throw new IllegalArgumentException(args[0]);
            }
        }
    }
}

// A client of Peerloom's local HTTP API. It needs .NET Standard 2.0 and Json.NET, which Unity ships as the package
// com.unity.nuget.newtonsoft-json. No call blocks, and any thread may make one.
using System;
using System.Collections.Generic;
using System.Diagnostics;
using System.IO;
using System.Net.Http;
using System.Net.Http.Headers;
using System.Text;
using System.Threading;
using System.Threading.Tasks;
using Newtonsoft.Json.Linq;

namespace Peerloom
{
    public class PeerloomException : Exception
    {
        /// <summary>The API's word for the failure, or "unreachable".</summary>
        public readonly string Error;

        public PeerloomException(string error, string message) : base(message) { Error = error; }
    }

    public sealed class Episode
    {
        internal JObject Head;
        internal JObject Unsent;
        internal int Sequence;
    }

    public sealed class Client : IDisposable
    {
        const int SendEveryMs = 250, SamplesPerRequest = 256;
        const int RequestsMax = 4096;  // While the daemon is away. Past it, samples are dropped and counted.

        /// <summary>Raised, on any thread, when the daemon refuses samples.</summary>
        public event Action<PeerloomException> Refused;
        public long Dropped { get { return Interlocked.Read(ref dropped); } }

        readonly string home;
        readonly HttpClient http = new HttpClient(new HttpClientHandler { UseProxy = false });
        readonly Queue<KeyValuePair<Episode, JObject>> queue = new Queue<KeyValuePair<Episode, JObject>>();
        readonly SemaphoreSlim sending = new SemaphoreSlim(1);
        readonly Timer timer;
        JObject api;
        long dropped;

        /// <param name="home">The daemon's home, which holds api.json.</param>
        public Client(string home)
        {
            this.home = Path.GetFullPath(home).TrimEnd(Path.DirectorySeparatorChar);
            http.Timeout = Timeout.InfiniteTimeSpan;
            timer = new Timer(async _ => { if (sending.CurrentCount > 0) await Send(); }, null, SendEveryMs, SendEveryMs);
        }

        /// <summary>Start the daemon that ships with the game. It stops when the game does.</summary>
        public void Launch(string executable, string networkFile)
        {
            var arguments = $"--network \"{networkFile}\" --home \"{home}\" --with-process {Process.GetCurrentProcess().Id}";
            Process.Start(new ProcessStartInfo(executable, arguments) { UseShellExecute = false, CreateNoWindow = true });
        }

        public Episode Begin(string stream, string player = null, bool bot = false)
        {
            var head = new { stream, episode = Guid.NewGuid().ToString("N"), player, bot };
            return new Episode { Head = JObject.FromObject(head) };
        }

        /// <summary>Copy one sample: an object or a dictionary whose values are numbers, text and arrays.</summary>
        public void Record(Episode episode, object sample)
        {
            var copy = JObject.FromObject(sample);
            lock (queue)
            {
                var body = OpenRequest(episode);
                if (body == null) Interlocked.Increment(ref dropped);
                else ((JArray)body["samples"]).Add(copy);
            }
        }

        /// <param name="how">"terminated", "truncated" or "abandoned".</param>
        public void End(Episode episode, object outcome = null, string how = "terminated")
        {
            lock (queue)
            {
                var body = OpenRequest(episode);
                if (body == null) return;
                body["outcome"] = JObject.FromObject(outcome ?? new { });
                body["end"] = how;
            }
        }

        public async Task<JObject> SetConsent(bool consent)
        {
            if (consent) await Drain().ConfigureAwait(false);  // What was recorded without consent must not arrive after it.
            return await Call(HttpMethod.Put, "consent", new { consent }).ConfigureAwait(false);
        }

        public Task<JObject> Status() { return Call(HttpMethod.Get, "status"); }

        /// <summary>The outputs by name, or null when the game's own fallback should answer.</summary>
        public async Task<JObject> Infer(string model, object inputs)
        {
            try
            {
                var answer = await Call(HttpMethod.Post, Model(model) + "/infer", new { inputs, fallback = true }).ConfigureAwait(false);
                return answer["outputs"] as JObject;
            }
            catch (PeerloomException error) when (error.Error == "unreachable") { return null; }
        }

        /// <summary>The version in force, once it is neither null nor newerThan, or after timeout seconds.</summary>
        public async Task<string> WaitForVersion(string model, string newerThan = null, int timeout = 60)
        {
            var path = $"{Model(model)}?newer_than={newerThan}&timeout={timeout}";
            return (string)(await Call(HttpMethod.Get, path, null, timeout).ConfigureAwait(false))["version"];
        }

        /// <summary>The verified model as one ONNX file.</summary>
        public Task<byte[]> FetchOnnx(string model) { return Request(HttpMethod.Get, Model(model) + "/onnx", null, 0); }

        /// <summary>True once all that was recorded is acknowledged by the network.</summary>
        public Task<bool> Flush(int timeout = 30) { return AfterQueue("flush", new { timeout }, timeout); }

        /// <summary>Erase everyone who played on this machine. True once the network has accepted it.</summary>
        public Task<bool> Forget(int timeout = 30) { return AfterQueue("forget", new { timeout }, timeout); }

        public Task<bool> ForgetPlayer(string player, int timeout = 30)
        {
            return AfterQueue("forget", new { player, timeout }, timeout);
        }

        public void Dispose()
        {
            timer.Dispose();
            Send().Wait(1000);
            http.Dispose();
        }

        static string Model(string name) { return "models/" + Uri.EscapeDataString(name); }

        JObject OpenRequest(Episode episode)
        {
            if (episode.Unsent != null && ((JArray)episode.Unsent["samples"]).Count < SamplesPerRequest) return episode.Unsent;
            episode.Unsent = null;
            if (queue.Count >= RequestsMax)
            {
                episode.Head["episode"] = Guid.NewGuid().ToString("N");  // So that no episode has a gap.
                return null;
            }
            var body = episode.Unsent = (JObject)episode.Head.DeepClone();
            body["sequence"] = ++episode.Sequence;  // A request that is sent twice counts once.
            body["samples"] = new JArray();
            queue.Enqueue(new KeyValuePair<Episode, JObject>(episode, body));
            return body;
        }

        // False if the daemon is away.
        async Task<bool> Send()
        {
            await sending.WaitAsync().ConfigureAwait(false);
            try
            {
                int count;
                lock (queue) count = queue.Count;
                for (; count > 0; count--)
                {
                    KeyValuePair<Episode, JObject> next;
                    lock (queue)
                    {
                        next = queue.Peek();
                        if (next.Key.Unsent == next.Value) next.Key.Unsent = null;
                    }
                    try { await Call(HttpMethod.Post, "record", next.Value).ConfigureAwait(false); }
                    catch (PeerloomException error)
                    {
                        if (error.Error == "unreachable") return false;
                        Interlocked.Add(ref dropped, ((JArray)next.Value["samples"]).Count);
                        Refused?.Invoke(error);
                    }
                    lock (queue) queue.Dequeue();
                }
                return true;
            }
            finally { sending.Release(); }
        }

        async Task Drain()
        {
            if (!await Send().ConfigureAwait(false)) throw new PeerloomException("unreachable", "the daemon does not answer");
        }

        async Task<bool> AfterQueue(string path, object body, int timeout)
        {
            await Drain().ConfigureAwait(false);
            return (bool)(await Call(HttpMethod.Post, path, body, timeout).ConfigureAwait(false))["done"];
        }

        async Task<JObject> Call(HttpMethod method, string path, object body = null, int wait = 0)
        {
            return JObject.Parse(Encoding.UTF8.GetString(await Request(method, path, body, wait).ConfigureAwait(false)));
        }

        async Task<byte[]> Request(HttpMethod method, string path, object body, int wait)
        {
            var json = body == null ? null : JObject.FromObject(body).ToString(Newtonsoft.Json.Formatting.None);
            try
            {
                var known = api ?? (api = JObject.Parse(File.ReadAllText(Path.Combine(home, "api.json"))));
                using (var deadline = new CancellationTokenSource(TimeSpan.FromSeconds(wait + 30)))
                using (var request = new HttpRequestMessage(method, $"{known["url"]}/v1/{path}"))
                {
                    request.Headers.Authorization = new AuthenticationHeaderValue("Bearer", (string)known["token"]);
                    request.Headers.ExpectContinue = false;
                    if (json != null) request.Content = new StringContent(json, Encoding.UTF8, "application/json");
                    using (var response = await http.SendAsync(request, deadline.Token).ConfigureAwait(false))
                    {
                        var bytes = await response.Content.ReadAsByteArrayAsync().ConfigureAwait(false);
                        if (response.IsSuccessStatusCode) return bytes;
                        if ((int)response.StatusCode == 401) throw new IOException("the token has changed");
                        var problem = JObject.Parse(Encoding.UTF8.GetString(bytes));
                        throw new PeerloomException((string)problem["error"], (string)problem["message"]);
                    }
                }
            }
            catch (Exception error) when (!(error is PeerloomException))
            {
                api = null;  // A daemon that restarts has a new port and token.
                throw new PeerloomException("unreachable", "the daemon does not answer: " + error.Message);
            }
        }
    }
}

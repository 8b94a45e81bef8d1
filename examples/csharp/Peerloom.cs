// A client of Peerloom's local HTTP API. It needs .NET Standard 2.0 and Json.NET, which Unity ships as the package
// com.unity.nuget.newtonsoft-json. No call blocks, and any thread may make one.
using System;
using System.Collections.Generic;
using System.Diagnostics;
using System.IO;
using System.Linq;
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
        internal Queued Last;
        internal int Sequence;
    }

    /// <summary>A request that is sent again until the daemon answers it.</summary>
    sealed class Queued
    {
        public HttpMethod Method;
        public string Path;
        public JObject Body;
        public bool Sent;
        public int Epoch;

        public int Samples { get { return Body["samples"] == null ? 0 : ((JArray)Body["samples"]).Count; } }
    }

    public sealed class OnnxFile
    {
        public string Version;
        public byte[] Bytes;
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
        readonly List<Queued> queue = new List<Queued>();  // Oldest first. The first may be on its way.
        readonly JObject versions = new JObject();  // Of the models that the engine runs itself.
        readonly SemaphoreSlim sending = new SemaphoreSlim(1);
        readonly Timer timer;
        JObject api;
        long dropped;
        bool refused;  // Whether the game has withdrawn consent.
        int epoch;  // Counts changes of consent and of version, which a sample must not overtake.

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

        /// <summary>
        /// A refusal holds at once, whether the daemon is running or not. Either choice is sent again until the daemon
        /// has it, even after this task has failed.
        /// </summary>
        public Task<JObject> SetConsent(bool consent)
        {
            lock (queue)
            {
                refused = !consent;
                if (refused)
                {
                    Interlocked.Add(ref dropped, queue.Sum(request => request.Samples));
                    queue.RemoveAll(request => request.Body.Property("version") == null);
                    try { File.Delete(Path.Combine(home, "spool", "consent")); }  // The last run's "yes".
                    catch (Exception error) when (error is IOException || error is UnauthorizedAccessException) { }
                }
                if (queue.Count == 0 || (bool?)queue[queue.Count - 1].Body["consent"] != consent) Change("consent", new { consent });
            }
            return AfterQueue(HttpMethod.Get, "consent", null, 0);
        }

        /// <summary>For an engine that runs the file from FetchOnnx itself: the version that it uses from now on, or null for none.</summary>
        public void UseVersion(string model, string version)
        {
            lock (queue)
            {
                if (versions.Property(model) != null && (string)versions[model] == version) return;
                versions[model] = new JValue((object)version);
                Change(Model(model) + "/running", new { version });
            }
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
        public async Task<byte[]> FetchOnnx(string model) { return (await FetchOnnxFile(model).ConfigureAwait(false)).Bytes; }

        /// <summary>The same, with the version to pass to UseVersion.</summary>
        public async Task<OnnxFile> FetchOnnxFile(string model)
        {
            var file = new OnnxFile();
            Action<HttpResponseHeaders> read = headers => file.Version = headers.GetValues("Peerloom-Version").First();
            file.Bytes = await Request(HttpMethod.Get, Model(model) + "/onnx", null, 0, read).ConfigureAwait(false);
            return file;
        }

        /// <summary>True once all that was recorded is acknowledged by the network.</summary>
        public Task<bool> Flush(int timeout = 30) { return Done("flush", new { timeout }, timeout); }

        /// <summary>Erase the player of this machine, where players have no names. True once the network has accepted it.</summary>
        public Task<bool> Forget(int timeout = 30) { return Done("forget", new { timeout }, timeout); }

        public Task<bool> ForgetPlayer(string player, int timeout = 30) { return Done("forget", new { player, timeout }, timeout); }

        public Task<bool> ForgetEveryone(int timeout = 30) { return Done("forget", new { everyone = true, timeout }, timeout); }

        /// <summary>For the player to keep. With it, the studio can erase their play after this home is gone.</summary>
        public async Task<string> ErasureCode(string player = null)
        {
            return (string)(await Call(HttpMethod.Post, "erasure-code", new { player }).ConfigureAwait(false))["code"];
        }

        public void Dispose()
        {
            timer.Dispose();
            Send().Wait(1000);
            http.Dispose();
        }

        static string Model(string name) { return "models/" + Uri.EscapeDataString(name); }

        void Change(string path, object body)
        {
            queue.Add(new Queued { Method = HttpMethod.Put, Path = path, Body = JObject.FromObject(body), Epoch = ++epoch });
        }

        JObject OpenRequest(Episode episode)
        {
            if (refused) return null;
            var last = episode.Last;
            if (last != null && !last.Sent && last.Epoch == epoch && last.Samples < SamplesPerRequest) return last.Body;
            episode.Last = null;
            if (queue.Count >= RequestsMax)
            {
                episode.Head["episode"] = Guid.NewGuid().ToString("N");  // So that no episode has a gap.
                return null;
            }
            var body = (JObject)episode.Head.DeepClone();
            body["sequence"] = ++episode.Sequence;  // A request that is sent twice counts once.
            body["samples"] = new JArray();
            body["versions"] = versions.DeepClone();
            queue.Add(episode.Last = new Queued { Method = HttpMethod.Post, Path = "record", Body = body, Epoch = epoch });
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
                    Queued next;
                    lock (queue)
                    {
                        if (queue.Count == 0) break;
                        next = queue[0];
                        next.Sent = true;
                    }
                    PeerloomException refusal = null;
                    try { await Call(next.Method, next.Path, next.Body).ConfigureAwait(false); }
                    catch (PeerloomException error) { refusal = error; }
                    if (refusal != null && refusal.Error == "unreachable") return false;
                    lock (queue)
                    {
                        if (queue.Remove(next) && refusal != null) Interlocked.Add(ref dropped, next.Samples);
                    }
                    if (refusal != null) Refused?.Invoke(refusal);
                }
                return true;
            }
            finally { sending.Release(); }
        }

        async Task<JObject> AfterQueue(HttpMethod method, string path, object body, int timeout)
        {
            if (!await Send().ConfigureAwait(false)) throw new PeerloomException("unreachable", "the daemon does not answer");
            return await Call(method, path, body, timeout).ConfigureAwait(false);
        }

        async Task<bool> Done(string path, object body, int timeout)
        {
            return (bool)(await AfterQueue(HttpMethod.Post, path, body, timeout).ConfigureAwait(false))["done"];
        }

        async Task<JObject> Call(HttpMethod method, string path, object body = null, int wait = 0)
        {
            return JObject.Parse(Encoding.UTF8.GetString(await Request(method, path, body, wait).ConfigureAwait(false)));
        }

        async Task<byte[]> Request(HttpMethod method, string path, object body, int wait, Action<HttpResponseHeaders> read = null)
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
                        if (response.IsSuccessStatusCode)
                        {
                            read?.Invoke(response.Headers);
                            return bytes;
                        }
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
